//! Putting allocnet on a node and taking it off. Both list their changes before making the first,
//! and the node serves calls after each one, so an interrupted run is simply repeated.

pub mod needs;

use crate::cni::Role;
use crate::kernel::programs::systemd;
use crate::model::Origin;
use crate::ops::attachment::load::import;
use crate::ops::commands::collect::{Options, collect};
use crate::ops::liveness::survey::{Entry, Subject, survey, without_nomad};
use crate::ops::{Error, Failures, Node, Result};
use crate::store::Scope;
use crate::store::placement::{self, Found, Installation};
use std::path::{Path, PathBuf};

/// The folder beside the executable in which `install --drop-in` keeps the plugins it replaced.
pub const ORIGINALS: &str = "allocnet-originals";
pub const EXECUTABLE: &str = "allocnet";
pub const GC_UNIT: &str = "allocnet-gc.service";
pub const DAEMON_UNIT: &str = "allocnet-daemon.service";
pub const USUAL_BIN_DIR: &str = "/opt/cni/bin";

const UNITS: [(&str, &str); 2] = [
    (GC_UNIT, include_str!("../../packaging/systemd/allocnet-gc.service")),
    (DAEMON_UNIT, include_str!("../../packaging/systemd/allocnet-daemon.service")),
];

/// The folder of CNI plugins, and the folder in it that keeps the replaced ones.
#[derive(Clone, Debug)]
pub struct Folders {
    pub bin: PathBuf,
    pub originals: PathBuf,
}

impl Folders {
    pub fn executable(&self) -> PathBuf {
        self.bin.join(EXECUTABLE)
    }
}

#[derive(Debug)]
pub enum Change {
    Write {
        path: PathBuf,
        bytes: Vec<u8>,
        mode: u32,
    },
    Link {
        path: PathBuf,
        target: PathBuf,
    },
    /// `target` is set where the original is a link, and is its target as seen from `to`.
    Keep {
        from: PathBuf,
        to: PathBuf,
        target: Option<PathBuf>,
    },
    Restore {
        from: PathBuf,
        to: PathBuf,
        target: Option<PathBuf>,
    },
    Remove(PathBuf),
    Systemctl(Vec<&'static str>),
}

impl Change {
    pub fn apply(&self) -> Result<()> {
        let duplicate = |from: &Path, to: &Path, target: &Option<PathBuf>| match target {
            Some(target) => placement::link(to, target),
            None => placement::hard_link(to, from),
        };
        match self {
            Self::Write { path, bytes, mode } => placement::write(path, bytes, *mode)?,
            Self::Link { path, target } => placement::link(path, target)?,
            Self::Keep { from, to, target } => duplicate(from, to, target)?,
            Self::Restore { from, to, target } => {
                duplicate(from, to, target)?;
                placement::remove(from)?;
            }
            Self::Remove(path) => placement::remove(path)?,
            Self::Systemctl(arguments) => systemd::systemctl(arguments)?,
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    pub changes: Vec<Change>,
    pub warnings: Vec<String>,
}

impl Plan {
    /// Whether the file has to be written.
    fn write(&mut self, path: PathBuf, bytes: &[u8], mode: u32) -> Result<bool> {
        let differs = placement::inspect(&path)? != Found::File { bytes: bytes.into(), mode };
        self.changes.extend(differs.then(|| Change::Write { path, bytes: bytes.into(), mode }));
        Ok(differs)
    }

    fn remove(&mut self, path: PathBuf) -> Result<()> {
        if placement::inspect(&path)? != Found::Nothing {
            self.changes.push(Change::Remove(path));
        }
        Ok(())
    }
}

pub fn drop_in_names() -> impl Iterator<Item = &'static str> {
    Role::DROP_INS.into_iter().map(|(name, _)| name)
}

pub fn unit_path(name: &str) -> PathBuf {
    Path::new(systemd::UNIT_FOLDER).join(name)
}

/// The link that `systemctl enable` makes for a unit.
pub fn enabling_link(name: &str) -> PathBuf {
    unit_path("multi-user.target.wants").join(name)
}

/// Whether a plugin's name holds allocnet, as a link or as a copy. Keeping allocnet as the
/// original portmap would make it hand calls over to itself without end.
fn is_allocnet(found: &Found) -> bool {
    // Every release's executable contains this string, because this function does.
    let mark: &[u8] = std::hint::black_box(b"this executable is a release of allocnet");
    match found {
        Found::Nothing => false,
        Found::Link(target) => target.ends_with(EXECUTABLE),
        Found::File { bytes, .. } => {
            bytes.windows(mark.len()).any(|words| words.first() == mark.first() && words == mark)
        }
    }
}

/// Whether `path` holds a plugin of somebody else's. A link back to the `kept` original does not count:
/// keeping the link would replace that original with a link to itself.
fn is_another_plugin(path: &Path, found: &Found, kept: &Path) -> bool {
    let leads_to_kept = matches!(found, Found::Link(_))
        && path.canonicalize().is_ok_and(|target| kept.canonicalize().is_ok_and(|kept| kept == target));
    *found != Found::Nothing && !is_allocnet(found) && !leads_to_kept
}

pub fn plan_install(folders: &Folders, drop_in: bool) -> Result<Plan> {
    let mut plan = Plan::default();
    let is_new = plan.write(folders.executable(), &placement::own_executable()?, 0o755)?;
    if drop_in {
        plan_drop_in(&mut plan, folders)?;
    }
    if systemd::is_running() {
        plan_units(&mut plan, folders, is_new)?;
    }
    Ok(plan)
}

fn plan_drop_in(plan: &mut Plan, folders: &Folders) -> Result<()> {
    for name in drop_in_names() {
        let path = folders.bin.join(name);
        let found = placement::inspect(&path)?;
        if found == Found::Link(EXECUTABLE.into()) {
            continue;
        }
        if is_another_plugin(&path, &found, &folders.originals.join(name)) {
            // Joining leaves an absolute target as it is.
            let target =
                if let Found::Link(target) = found { Some(Path::new("..").join(target)) } else { None };
            plan.changes.push(Change::Keep { from: path.clone(), to: folders.originals.join(name), target });
        }
        plan.changes.push(Change::Link { path, target: EXECUTABLE.into() });
    }
    Ok(())
}

/// The path as one word of a unit, if systemd can run a program there.
fn unit_word(path: &Path) -> Option<String> {
    let is_refused = |c: char| c.is_control() || "\"'\\$".contains(c);
    let word = path.to_str().filter(|path| !path.contains(is_refused))?.replace('%', "%%");
    Some(if word.contains(' ') { format!("\"{word}\"") } else { word })
}

/// The unit's text for an executable in another folder than the usual one.
fn relocated(unit: &str, folders: &Folders) -> Option<String> {
    let (executable, bin) = (unit_word(&folders.executable())?, unit_word(&folders.bin)?);
    let usual = format!("{USUAL_BIN_DIR}/{EXECUTABLE}");
    let pieces: Vec<String> = unit.split(&usual).map(|piece| piece.replace(USUAL_BIN_DIR, &bin)).collect();
    Some(pieces.join(&executable))
}

fn plan_units(plan: &mut Plan, folders: &Folders, executable_is_new: bool) -> Result<()> {
    let refusal = || {
        Error::InTheWay(format!(
            "systemd cannot run a program in {}; choose a --bin-dir of plain text without quotes, \\ or $",
            folders.bin.display()
        ))
    };
    let (earlier, mut restart) = (plan.changes.len(), false);
    for (name, text) in UNITS {
        let path = unit_path(name);
        let found = placement::inspect(&path)?;
        if found == Found::Link("/dev/null".into()) {
            plan.warnings.push(format!("{name} is masked, and stays so"));
            continue;
        }
        let text = relocated(text, folders).ok_or_else(refusal)?;
        let rewritten = plan.write(path.clone(), text.as_bytes(), 0o644)?;
        if name == DAEMON_UNIT {
            restart = found != Found::Nothing && (rewritten || executable_is_new);
        } else if placement::inspect(&enabling_link(name))? != Found::Link(path.clone()) {
            plan.changes.push(Change::Link { path: enabling_link(name), target: path });
        }
    }
    if plan.changes.len() > earlier {
        plan.changes.push(Change::Systemctl(vec!["daemon-reload"]));
    }
    if restart {
        plan.changes.push(Change::Systemctl(vec!["try-restart", DAEMON_UNIT]));
    }
    Ok(())
}

/// Notes the installation, and imports what is attached. Returns what went wrong: neither step
/// is worth failing for, since each network's first call imports too.
pub fn settle(node: &Node, folders: &Folders, drop_in: bool) -> Vec<String> {
    let mut failures = Failures::default();
    if let Some(lock) = failures.note(node.store.lock(Scope::Import)) {
        failures.note(node.store.save_installation(&Installation { bin_dir: folders.bin.clone(), drop_in }));
        failures.note(import::import(node, &lock, []));
    }
    failures.messages
}

pub fn daemon_is_enabled() -> bool {
    enabling_link(DAEMON_UNIT).is_symlink()
}

pub fn plan_uninstall(folders: &Folders) -> Result<Plan> {
    let mut plan = Plan::default();
    plan_unit_removal(&mut plan, folders)?;
    for name in drop_in_names() {
        let (path, kept) = (folders.bin.join(name), folders.originals.join(name));
        let found = placement::inspect(&path)?;
        if is_another_plugin(&path, &found, &kept) {
            // A package upgrade has put a newer plugin here than the one that was kept.
            plan.remove(kept)?;
            continue;
        }
        let target = match placement::inspect(&kept)? {
            Found::Nothing if found == Found::Nothing => continue,
            Found::Nothing => {
                plan.warnings.push(format!("no original {name} was kept; Nomad's bridge mode needs one"));
                plan.changes.push(Change::Remove(path));
                continue;
            }
            Found::Link(target) => Some(target.strip_prefix("..").unwrap_or(&target).into()),
            Found::File { .. } => None,
        };
        plan.changes.push(Change::Restore { from: kept, to: path, target });
    }
    plan.remove(folders.executable())?;
    Ok(plan)
}

/// Only the units that run this folder's executable are this installation's.
fn plan_unit_removal(plan: &mut Plan, folders: &Folders) -> Result<()> {
    let Some(word) = unit_word(&folders.executable()) else { return Ok(()) };
    let start = format!("ExecStart={word} ");
    for (name, _) in UNITS {
        let Found::File { bytes, .. } = placement::inspect(&unit_path(name))? else { continue };
        if String::from_utf8_lossy(&bytes).contains(&start) {
            plan.changes.extend(systemd::is_running().then(|| Change::Systemctl(vec!["stop", name])));
            plan.remove(enabling_link(name))?;
            plan.remove(unit_path(name))?;
        }
    }
    if !plan.changes.is_empty() && systemd::is_running() {
        plan.changes.push(Change::Systemctl(vec!["daemon-reload"]));
    }
    Ok(())
}

/// The attachments that may be alive, and that allocnet and not another plugin is in charge of.
pub fn dependents(node: &Node) -> Result<Vec<Entry>> {
    let mut entries = survey(node, &[], without_nomad)?.entries;
    entries.retain(|entry| match &entry.subject {
        _ if entry.verdict.is_dead() => false,
        // A veth with allocnet's name shows that the claim is allocnet's, and that its record is lost.
        Subject::Claim(pool, claim) => {
            claim.key(&pool.network).is_some_and(|key| !matches!(node.net.device(&key.veth()), Ok(None)))
        }
        Subject::Unreadable(_) => true,
        Subject::Record(record) => record.origin() != Origin::Imported,
    });
    Ok(entries)
}

/// A last gc, since nobody else will remove the rules of dead attachments. Returns what went wrong.
pub fn leave(node: &Node, folders: &Folders) -> Vec<String> {
    let mut failures = Failures::default();
    failures.note(placement::remove_if_empty(&folders.originals));
    if failures.note(node.store.installation()).flatten().is_some_and(|noted| noted.bin_dir == folders.bin) {
        failures.note(node.store.forget_installation());
    }
    let report = failures.note(collect(node, &Options::default(), without_nomad));
    failures.messages.extend(report.into_iter().flat_map(|report| report.errors));
    failures.messages
}

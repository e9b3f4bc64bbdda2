//! The CNI protocol: one call's environment and standard input, to its output and exit status.

use crate::cluster;
use crate::cni::{self, Args, Command, Config, Environment, MAX_CONFIG, Outcome, Role, Settings, Version};
use crate::install::ORIGINALS;
use crate::kernel::{Step, heap, programs};
use crate::model::{EventKind, Ipam, Key, Spec, listed, printable};
use crate::ops::call::Call;
use crate::ops::commands::{attach, check, detach, verbs};
use crate::ops::host::link::loopback;
use crate::ops::{self, Error, Node};
use crate::store::{self, Store};
use serde_json::{Value, json};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// The release of the reference plugins whose behaviour the drop-in names match.
const REFERENCE_VERSION: &str = "1.9.1";

/// What the executable prints when it is run as `name` with no command.
/// Nomad takes the first word that looks like a version.
pub fn banner(name: &str, drop_in: Option<Role>) -> String {
    let own = env!("CARGO_PKG_VERSION");
    let version =
        if drop_in.is_some() { format!("v{REFERENCE_VERSION}+allocnet.{own}") } else { format!("v{own}") };
    let supported = listed(drop_in.unwrap_or(Role::Native).versions());
    format!("CNI {name} plugin {version}\nCNI protocol versions supported: {supported}")
}

pub fn run(drop_in: Option<Role>) -> ExitCode {
    heap::share_among_threads();
    let mut version = Version::LATEST;
    let (output, status) = match serve(drop_in, &mut version) {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(error) => {
            let message = printable(&error.to_string());
            let reply = json!({ "cniVersion": version.name(), "code": code(&error), "msg": message });
            (Some(reply), ExitCode::FAILURE)
        }
    };
    match output.map(|output| writeln!(io::stdout(), "{output}")) {
        Some(Err(_)) => ExitCode::FAILURE,
        _ => status,
    }
}

/// The specification's codes, and from 100 on allocnet's own.
fn code(error: &Error) -> u32 {
    match error {
        Error::Input(cni::Error::Version(_)) => 1,
        Error::Input(cni::Error::Unsupported { .. }) => 2,
        Error::Input(cni::Error::Environment { .. }) => 4,
        Error::Input(cni::Error::Syntax(_) | cni::Error::WrongType { .. }) => 6,
        Error::Input(cni::Error::Invalid { .. }) | Error::Store(store::Error::Settings { .. }) => 7,
        Error::Store(store::Error::Io { .. }) | Error::Kernel(_) | Error::Steps(_) => 5,
        Error::OwnNamespace => 8,
        Error::Store(store::Error::Busy { .. }) | Error::Busy(_) | Error::TryAgain(_) => 11,
        Error::Unavailable(_) => 50,
        Error::NoAddress(_) => 100,
        Error::PortRefused(_) => 101,
        Error::TaskRunning(_) => 102,
        Error::InTheWay(_) => 103,
        Error::BridgeFull(_) => 104,
        Error::SandboxWrong(_) => 105,
        Error::Delegate { code, .. } => *code,
    }
}

fn warn(text: &str) {
    drop(writeln!(io::stderr(), "allocnet: warning: {}", printable(text)));
}

/// Sets `version` as soon as the config is parsed, so that an error is reported in the caller's version.
fn serve(drop_in: Option<Role>, version: &mut Version) -> ops::Result<Option<Value>> {
    let environment = Environment::read(|name| std::env::var_os(name))?;
    let command = environment.command;
    if command == Command::Version {
        let supported: Vec<&str> =
            drop_in.unwrap_or(Role::Native).versions().into_iter().map(Version::name).collect();
        return Ok(Some(json!({ "cniVersion": Version::LATEST.name(), "supportedVersions": supported })));
    }
    let mut input = Vec::new();
    let read = io::stdin().take(MAX_CONFIG as u64 + 1).read_to_end(&mut input);
    read.map_err(|error| Error::Steps(vec![format!("cannot read the config from standard input: {error}")]))?;
    let config = Config::parse(&input, drop_in, command)?;
    *version = config.version;
    match serve_config(&environment, &config, &input) {
        // Nomad asks for STATUS before DEL, and skips the DEL if STATUS fails. So a full pool would
        // never drain. The next ADD reports the fault instead.
        Err(error) if command == Command::Status && has_nomad_allocs(&config.name) => {
            warn(&error.to_string());
            Ok(None)
        }
        // Nomad answers a failed CHECK by destroying the sandbox, which cures nothing on the host.
        Err(error) if command == Command::Check && is_host_fault(&error) => {
            warn(&format!("CHECK passes without having seen everything: {error}"));
            Ok(None)
        }
        outcome => outcome,
    }
}

fn is_host_fault(error: &Error) -> bool {
    !matches!(error, Error::SandboxWrong(_) | Error::OwnNamespace | Error::Input(_))
}

/// Every Nomad that sends STATUS also sends the job's name with ADD.
fn has_nomad_allocs(network: &str) -> bool {
    let records = Store::from_environment().records().unwrap_or_default();
    records.iter().any(|record| record.key.network() == network && record.labels.job.is_some())
}

fn serve_config(environment: &Environment, config: &Config, input: &[u8]) -> ops::Result<Option<Value>> {
    let command = environment.command;
    let (settings, lacks_settings) = match store::load_settings() {
        Ok(settings) => (settings, false),
        Err(error) if matches!(command, Command::Add | Command::Status) && config.role.reads_settings() => {
            return Err(error.into());
        }
        Err(error) => {
            warn(&error.to_string());
            (Settings::default(), config.role.reads_settings())
        }
    };
    let node = Node::open()?;
    let mut spec = match config.spec(&environment.path, &environment.args, &settings) {
        // The config alone would undo what the settings have put in force.
        Ok(_) if lacks_settings && command == Command::Check => Spec::default(),
        Ok(spec) => spec,
        Err(cni::Error::Unsupported { .. })
            if config.role == Role::Portmap && original_portmap().is_some() =>
        {
            return hand_over(input);
        }
        Err(_) if command == Command::Del => Spec::default(),
        // A config that has changed under a healthy alloc must not cost it its namespace.
        Err(error) if command == Command::Check => {
            warn(&error.to_string());
            Spec::default()
        }
        Err(error) => return Err(error.into()),
    };
    if let Some(Ipam::Pool(pool)) = &mut spec.ipam {
        pool.data_dir = absolute(&pool.data_dir)?;
    }
    let outcome = cluster::calls::resolve(&node, command, spec)
        .and_then(|spec| dispatch(&node, environment, config, spec));
    for event in node.take_events().iter().filter(|event| event.kind == EventKind::Warned) {
        warn(&event.reason);
    }
    Ok(outcome?.map(|outcome| outcome.render(config.version)))
}

/// A relative `dataDir` starts at the runtime's working folder, which gc does not share.
fn absolute(data_dir: &Path) -> ops::Result<PathBuf> {
    Ok(std::path::absolute(data_dir).step(|| format!("find the dataDir {}", data_dir.display()))?)
}

fn key(environment: &Environment, config: &Config) -> cni::Result<Key> {
    let key = Key::new(&config.name, &environment.id, &environment.ifname);
    key.map_err(|problem| cni::Error::Environment { variable: "CNI_CONTAINERID", problem })
}

fn dispatch(
    node: &Node,
    environment: &Environment,
    config: &Config,
    spec: Spec,
) -> ops::Result<Option<Outcome>> {
    let (role, command) = (config.role, environment.command);
    match command {
        Command::Gc | Command::Status if role == Role::Loopback => return Ok(None),
        Command::Gc => {
            let valid = config.valid_attachments()?;
            return verbs::gc(node, &config.name, &spec, role.sections(), valid.as_ref()).map(|()| None);
        }
        Command::Status => return verbs::status(node, &config.name, &spec).map(|()| None),
        _ => {}
    }

    let call = Call {
        key: key(environment, config)?,
        netns: environment.netns.clone().into(),
        allow_own_netns: environment.allow_own_netns,
        labels: Args::parse(&environment.args).labels(),
        previous: if command == Command::Del {
            config.previous().unwrap_or_default()
        } else {
            config.previous()?
        },
        spec,
    };
    match (role, command) {
        (Role::Loopback, _) => serve_loopback(node, &call, command),
        (_, Command::Del) => {
            let data_dir = config.data_dir().and_then(|folder| absolute(&folder).ok());
            let detach = || detach::detach(node, &call, role.sections(), data_dir);
            if role.sections().lease {
                cluster::lan::calls::del(node, &call.key, detach)?;
            } else {
                detach()?;
            }
            Ok(None)
        }
        (_, Command::Check) => check::check(node, &call, role.sections().link).map(|()| None),
        (Role::Portmap | Role::Firewall, _) if call.previous.is_none() => {
            let problem = "is required: this plugin must follow one that makes the interface".into();
            Err(cni::Error::Invalid { key: "prevResult".into(), problem }.into())
        }
        _ => {
            let added = cluster::calls::add(node, &call, |call| attach::attach(node, call))?;
            Ok(Some(match (role, call.previous) {
                (Role::Portmap | Role::Firewall, Some(previous)) => previous,
                (Role::Native, Some(previous)) => added.after(previous),
                _ => added,
            }))
        }
    }
}

fn serve_loopback(node: &Node, call: &Call, command: Command) -> ops::Result<Option<Outcome>> {
    match (command, call.sandbox(node)?) {
        (Command::Del, sandbox) => {
            sandbox.map_or(Ok(()), |sandbox| loopback::set(&sandbox, false)).map(|()| None)
        }
        (Command::Check, None) => Err(call.wrong("is no network namespace")),
        (_, None) => Err(call.no_sandbox()),
        (Command::Check, Some(sandbox)) => loopback::check(&sandbox).map(|()| None),
        (_, Some(sandbox)) => {
            loopback::set(&sandbox, true)?;
            call.previous.clone().map_or_else(|| loopback::describe(&sandbox), Ok).map(Some)
        }
    }
}

fn original_portmap() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name(ORIGINALS).join("portmap"))
        .filter(|path| path.is_file())
}

/// Lets the reference portmap serve a config in iptables' own syntax.
fn hand_over(input: &[u8]) -> ops::Result<Option<Value>> {
    let output =
        programs::run(&mut std::process::Command::new(original_portmap().unwrap_or_default()), input)?;
    drop(io::stderr().write_all(&output.stderr));
    let reply = cni::parse_json(&output.stdout).ok();
    if output.status.success() { Ok(reply) } else { Err(Error::of_plugin("the original portmap", &output)) }
}

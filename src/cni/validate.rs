//! A network's file, checked as a runtime and then each of allocnet's roles would read it.

use super::json::check_size;
use super::keys::guard;
use super::spelling::{self, nearest};
use super::{Command, Config, DaemonSettings, Error, Field, Result, Role, Settings, Version, parse_json};
use serde::Serialize;
use serde_json::{Map, Value, json};

const MAX_PLUGINS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Findings {
    /// Why ADD would fail.
    pub errors: Vec<String>,
    /// What allocnet accepts, and is probably not meant.
    pub warnings: Vec<String>,
}

/// What the file's name promises. Nomad chooses its parser by the name alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    List,
    Single,
    Either,
}

impl Findings {
    pub fn of_error(error: impl ToString) -> Self {
        Self { errors: vec![error.to_string()], warnings: Vec::new() }
    }

    pub fn of_settings(bytes: &[u8]) -> Self {
        let read = Settings::parse(bytes)
            .and_then(|settings| DaemonSettings::read(&settings).and_then(|_| settings.warnings()));
        read.map_or_else(Self::of_error, |warnings| Self { errors: Vec::new(), warnings })
    }

    pub fn of_network(bytes: &[u8], shape: Shape) -> Self {
        let mut findings = Self::default();
        if let Err(error) = findings.read_file(bytes, shape) {
            findings.errors.push(error.to_string());
        }
        findings
    }

    fn read_file(&mut self, bytes: &[u8], shape: Shape) -> Result<()> {
        check_size(bytes).map_err(|problem| Error::Syntax(format!("the file {problem}")))?;
        if bytes.starts_with("\u{feff}".as_bytes()) {
            self.warnings
                .push("the file starts with a byte-order mark, which Nomad refuses; remove it".into());
        }
        let document = parse_json(bytes)?;
        let root = Field::root(&document);
        let plugins = root.get("plugins")?;
        let served = match (shape, plugins.is_set()) {
            (Shape::Single, true) => return Err(plugins.invalid("is read only in a file named *.conflist")),
            (Shape::List, _) | (_, true) => self.read_list(&root)?,
            _ => self.read_plugin(&root, &Map::new())?,
        };
        if !served {
            self.warnings.push("allocnet serves no plugin in this file, so little was checked".into());
        }
        Ok(())
    }

    /// Whether allocnet serves any of the plugins.
    fn read_list(&mut self, root: &Field) -> Result<bool> {
        self.warnings.extend(spelling::in_list(root));
        let plugins = root.get("plugins")?;
        let mut shared = Map::new();
        shared.insert("name".into(), root.get("name")?.required(Field::text)?.into());
        shared.insert("cniVersion".into(), list_version(root)?.into());
        // A fault in the shared keys is the list's, and is told once.
        Config::from_value(shared.clone().into(), None, Command::Add)?;
        let outcomes = plugins.each(MAX_PLUGINS, |plugin| Ok(self.read_plugin(plugin, &shared)))?;
        if outcomes.is_empty() {
            return Err(plugins.invalid("is required in a .conflist file, with at least one plugin"));
        }
        self.errors.extend(outcomes.iter().filter_map(|outcome| Some(outcome.as_ref().err()?.to_string())));
        Ok(outcomes.iter().any(|outcome| *outcome != Ok(false)))
    }

    /// Whether allocnet serves the plugin. `shared` are the keys that the runtime adds to its config.
    fn read_plugin(&mut self, plugin: &Field, shared: &Map<String, Value>) -> Result<bool> {
        let (kind, ipam) = (plugin.get("type")?, plugin.get("ipam")?);
        let ipam_kind = ipam.get("type")?;
        self.warnings.extend([&kind, &ipam_kind].into_iter().filter_map(misspelt_plugin));
        let has_pool = matches!(ipam_kind.text()?, Some("allocnet" | "host-local"));
        let role = match kind.required(Field::text)? {
            "allocnet" => Role::Native,
            name => match Role::of_drop_in(name).or(has_pool.then_some(Role::Ipam)) {
                Some(role) => role,
                None => return Ok(false),
            },
        };
        self.warnings.extend(spelling::in_plugin(plugin, role, has_pool));
        if role.sections().link && ipam_kind.text()?.is_none() && !ipam.members()?.is_empty() {
            let problem = "is missing, so the other keys of ipam are ignored and no address is given";
            self.warnings.push(ipam_kind.invalid(problem).to_string());
        }

        let config = Config::from_value(as_sent(plugin, shared)?, Some(role), Command::Add);
        match config.and_then(|config| config.spec("", "", &Settings::default())) {
            Ok(spec) if spec.pool().is_some_and(|pool| pool.data_dir.is_relative()) => {
                let problem = "is relative, so the claims move with the runtime's working folder";
                self.warnings.push(ipam.get("dataDir")?.invalid(problem).to_string());
            }
            Ok(_) => {}
            Err(Error::Unsupported { key, .. }) if role == Role::Portmap => {
                let problem =
                    "sends the call to the original portmap, which `allocnet install --drop-in` keeps";
                self.warnings.push(plugin.get(&key)?.invalid(problem).to_string());
            }
            Err(error) => return Err(with_full_path(error, plugin)?),
        }
        if role.sections().link {
            self.warnings.extend(guard::hidden_rules(plugin)?);
        }
        Ok(true)
    }
}

/// Of `cniVersion` and `cniVersions`, a runtime takes the highest that it knows.
fn list_version(root: &Field) -> Result<Option<String>> {
    let stated = root.get("cniVersion")?.text()?.map(String::from);
    let offered = root.get("cniVersions")?.texts()?.into_iter().chain(stated);
    Ok(offered.max_by_key(|text| Version::parse(text)))
}

fn misspelt_plugin(kind: &Field) -> Option<String> {
    let name = kind.text().ok()??;
    let known = Role::DROP_INS.into_iter().map(|(known, _)| known).chain(["allocnet"]);
    let meant = nearest(name, known).filter(|meant| *meant != name)?;
    Some(kind.invalid(format!("{name:?} is another plugin; did you mean {meant:?}?")).to_string())
}

/// What the plugin would get on its standard input.
fn as_sent(plugin: &Field, shared: &Map<String, Value>) -> Result<Value> {
    let mut sent = plugin.value().and_then(Value::as_object).cloned().unwrap_or_default();
    sent.retain(|name, _| !shared.keys().any(|key| key.eq_ignore_ascii_case(name)));
    sent.extend(shared.clone());
    let ipam = plugin.get("ipam")?;
    if plugin.get("capabilities")?.flag("ipRanges")?
        && !(ipam.get("ranges")?.is_set() || ipam.get("subnet")?.is_set())
    {
        sent.entry("runtimeConfig").or_insert(json!({ "ipRanges": [[{ "subnet": "192.0.2.0/24" }]] }));
    }
    Ok(sent.into())
}

/// Makes an error's key a path from the top of the file, not from the plugin.
fn with_full_path(error: Error, plugin: &Field) -> Result<Error> {
    let (key, problem) = match error {
        Error::Invalid { key, problem } | Error::Unsupported { key, problem } => (key, problem),
        Error::WrongType { key, expected } => (key, format!("expected {expected}")),
        other => ("type".into(), other.to_string()),
    };
    Ok(plugin.get(&key)?.invalid(problem))
}

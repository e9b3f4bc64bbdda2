//! libcni's cache of results, which tells what the reference plugins attached. It is only read.

use crate::cni::{self, Args, Field, Outcome};
use crate::model::{Assigned, Key, Labels, Mapping};
use crate::store::{Result, files};
use base64::Engine;
use std::path::{Path, PathBuf};

pub const FOLDER: &str = "/var/lib/cni/results";

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Key,
    pub netns: Option<PathBuf>,
    pub addresses: Vec<Assigned>,
    /// Empty unless the network has a plugin that maps ports.
    pub mappings: Vec<Mapping>,
    pub labels: Labels,
}

pub fn file_name(key: &Key) -> String {
    format!("{}-{}-{}", key.network(), key.id(), key.ifname())
}

/// Whether an ADD of `key` has succeeded since `boot_time`, and no DEL after it.
pub fn has_entry(key: &Key, boot_time: u64) -> bool {
    files::modified(&Path::new(FOLDER).join(file_name(key))).is_ok_and(|time| time >= Some(boot_time))
}

/// The entries written since `boot_time`, in milliseconds since 1970, whose file name is `wanted`.
/// Torn ones are left out.
pub fn entries(boot_time: u64, wanted: impl Fn(&str) -> bool) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for name in files::names(Path::new(FOLDER))?.iter().filter(|name| wanted(name)) {
        let path = Path::new(FOLDER).join(name);
        if path.is_file() && files::modified(&path)?.is_some_and(|time| time >= boot_time) {
            entries.extend(files::read(&path)?.and_then(|bytes| parse(&bytes).ok().flatten()));
        }
    }
    Ok(entries)
}

pub fn parse(bytes: &[u8]) -> cni::Result<Option<Entry>> {
    let document = cni::parse_json(bytes)?;
    let root = Field::root(&document);
    let text = |key: &str| root.get(key)?.required(Field::text);
    let Ok(key) = Key::new(text("networkName")?, text("containerId")?, text("ifName")?) else {
        return Ok(None);
    };
    let result = Outcome::read(&root.get("result")?)?;
    // Older versions of libcni name the namespace in the result alone.
    let in_result = result.interfaces.iter().find_map(|interface| interface.sandbox.as_deref());
    let pairs = root.get("cniArgs")?.each(usize::MAX, Field::texts)?;
    let pairs = pairs.into_iter().filter_map(|pair| <[String; 2]>::try_from(pair).ok()).map(Into::into);
    let config =
        base64::engine::general_purpose::STANDARD.decode(root.get("config")?.text()?.unwrap_or_default());
    let maps_ports = config.is_ok_and(|config| String::from_utf8_lossy(&config).contains("portMappings"));
    let mappings = cni::read_mappings(&root.get("capabilityArgs")?.get("portMappings")?);
    Ok(Some(Entry {
        netns: root.get("netns")?.text()?.or(in_result).map(PathBuf::from),
        addresses: result.addresses_of(key.ifname()),
        mappings: mappings.ok().filter(|_| maps_ports).unwrap_or_default(),
        labels: Args(pairs.collect()).labels(),
        key,
    }))
}

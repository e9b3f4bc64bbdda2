//! The bodies of the fuzz targets in fuzz/. Each feeds bytes to one parser, which must not panic,
//! and checks what must be true of anything that the parser accepts.

mod lan;
mod nomad;
mod pools;
mod rules;

pub use lan::*;
pub use nomad::*;
pub use pools::*;
pub use rules::*;

use crate::cni::validate::{Findings, Shape};
use crate::cni::{Args, Chain, Command, Config, Field, Outcome, Role, Settings, Version, parse_json};
use crate::model::{Dns, PortList, check_interface, check_network};
use crate::store::cni::libcni;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

/// A plugin's standard input, in every role.
pub fn config(bytes: &[u8]) {
    let Ok(document) = parse_json(bytes) else { return };
    for role in Role::DROP_INS.map(|(_, role)| Some(role)).into_iter().chain([None]) {
        let Ok(config) = Config::from_value(document.clone(), role, Command::Add) else { continue };
        assert_eq!(check_network(&config.name), Ok(()));
        drop((config.data_dir(), config.previous(), config.valid_attachments()));
        let Ok(spec) = config.spec("", "", &Settings::default()) else { continue };
        assert!(spec.link.iter().all(|link| check_interface(&link.bridge).is_ok()));
        for set in spec.pool().iter().flat_map(|pool| &pool.sets) {
            for offer in crate::ipam::candidates(set, None).take(3) {
                assert!(set.contains(offer.ip()) && offer.gateway != Some(offer.ip()));
            }
        }
    }
}

/// `CNI_ARGS`, by itself and as a config reads it.
pub fn args(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let args = Args::parse(&text);
    let written: Vec<String> = args.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
    assert_eq!(Args::parse(&written.join(";")).0, args.0);
    assert!(args.labels().job.is_none_or(|job| job.chars().count() <= 256));
    let config = br#"{"name": "n", "ipam": {"type": "host-local", "subnet": "10.0.0.0/24"}}"#;
    let config = Config::parse(config, Some(Role::Bridge), Command::Add).expect("the config is valid");
    if let Ok(spec) = config.spec("", &text, &Settings::default()) {
        let pool = spec.pool().expect("the config has a pool");
        assert!(pool.requested.iter().all(|address| pool.sets[0].assign(*address).is_some()));
    }
}

pub fn port_list(bytes: &[u8]) {
    let Ok(list) = String::from_utf8_lossy(bytes).parse::<PortList>() else { return };
    assert!(!list.contains(0) && list.0.is_sorted_by(|a, b| *a.end() < b.start() - 1));
    assert_eq!(list.to_string().parse(), Ok(list));
}

/// The node's settings file.
pub fn settings(bytes: &[u8]) {
    let Ok(settings) = Settings::parse(bytes) else { return };
    let (everywhere, nomad) = (settings.for_network("/").reserved, settings.for_network("nomad").reserved);
    assert!(!nomad.contains(0));
    assert!(everywhere.0.iter().all(|range| nomad.contains(*range.start())));
}

/// A `prevResult`, or a delegated plugin's output. The latest version carries all that was read.
pub fn result(bytes: &[u8]) {
    let Ok(outcome) = parse_json(bytes).and_then(|value| Outcome::read(&Field::root(&value))) else { return };
    drop((outcome.addresses_of("eth0"), outcome.clone().after(outcome.clone())));
    for version in Version::ALL {
        let again = Outcome::read(&Field::root(&outcome.render(version))).expect("our own result is valid");
        assert!(version != Version::LATEST || again == outcome);
    }
}

/// A file that `allocnet validate` is given, as a network and as settings.
pub fn validate(bytes: &[u8]) {
    for shape in [Shape::List, Shape::Single, Shape::Either] {
        let findings = Findings::of_network(bytes, shape);
        assert!(parse_json(bytes).is_ok() || !findings.errors.is_empty());
    }
    assert!(Settings::parse(bytes).is_ok() || !Findings::of_settings(bytes).errors.is_empty());
}

/// A file of libcni's cache. What follows a NUL becomes its `config`, since no fuzzer writes Base64.
pub fn libcni_cache(bytes: &[u8]) {
    let mut parts = bytes.splitn(2, |byte| *byte == 0);
    let mut file = parts.next().unwrap_or_default().to_vec();
    if let (Ok(Value::Object(mut members)), Some(config)) = (parse_json(&file), parts.next()) {
        members.insert("config".into(), BASE64_STANDARD.encode(config).into());
        file = Value::from(members).to_string().into();
    }
    if let Ok(Some(entry)) = libcni::parse(&file) {
        assert!(!libcni::file_name(&entry.key).contains('/'));
    }
    let Ok(chain) = Chain::from_cache(&file, &[[10, 0, 0, 2].into()]) else { return };
    drop(chain.pool());
    for plugin in &chain.plugins {
        // The daemon runs the file of this name.
        assert!(!plugin.kind.contains('/'));
        drop(plugin.input(Some(&chain.result)));
    }
}

pub fn resolv_conf(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let dns = Dns::from_resolv_conf(&text);
    let mut words = dns.nameservers.iter().chain(&dns.search).chain(&dns.options);
    assert!(words.all(|word| !word.is_empty() && !word.contains(char::is_whitespace)));
    assert_eq!(Dns::from_resolv_conf(&text.replace('\n', "\r\n")), dns);
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    macro_rules! by_name {
        ($($target:ident),+) => { [$((stringify!($target), $target as fn(&[u8]))),+] };
    }

    /// The seeds include each input that once failed.
    #[test]
    fn every_target_passes_its_seeds() {
        let seeds = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds");
        let targets = by_name!(
            args,
            config,
            daemon_socket,
            egress,
            iptables_save,
            lan_frame,
            lan_record,
            libcni_cache,
            nomad_node,
            pool_paths,
            pool_record,
            pool_state,
            port_list,
            process_files,
            resolv_conf,
            result,
            saved_table,
            settings,
            validate
        );
        assert_eq!(fs::read_dir(&seeds).unwrap().count(), targets.len());
        for (name, target) in targets {
            for seed in fs::read_dir(seeds.join(name)).unwrap() {
                target(&fs::read(seed.unwrap().path()).unwrap());
            }
        }
    }
}

use super::*;
use crate::model::PortList;
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::json;

fn read(bytes: &[u8]) -> Result<Spec> {
    let config = Config::parse(bytes, None, Command::Add)?;
    config.previous()?;
    config.spec("/opt/cni/bin", "", &Settings::default())
}

prop_compose! {
    /// Valid native configs.
    fn configs()(
        [gateway, masquerade, hairpin, snat] in any::<[bool; 4]>(),
        (octet, prefix) in (any::<u8>(), 16..=30u8),
        mtu in 68..=9000u32,
        ports in prop::collection::btree_map(1024..=u16::MAX, 1..=u16::MAX, 0..4),
    ) -> Value {
        let mapping = |(host, inner)| json!({"protocol": "tcp", "hostPort": host, "containerPort": inner});
        json!({
            "cniVersion": "1.0.0", "name": "apps", "type": "allocnet", "bridge": "apps0",
            "isGateway": gateway, "ipMasq": masquerade, "hairpinMode": hairpin, "snat": snat, "mtu": mtu,
            "reservedPorts": "22,100-102", "publishOn": ["eth0", "192.0.2.0/24"], "onPortInUse": "warn",
            "vlanTrunk": [{"minID": 5, "maxID": 6}], "ingressPolicy": "open",
            "dns": {"nameservers": ["192.0.2.53"]},
            "runtimeConfig": {"portMappings": ports.into_iter().map(mapping).collect::<Value>()},
            "ipam": {
                "type": "allocnet", "dataDir": "/run/cni", "routes": [{"dst": "0.0.0.0/0"}],
                "ranges": [[{"subnet": format!("10.{octet}.0.0/{prefix}")}], [{"subnet": "fd00::/64"}]],
            },
        })
    }
}

fn values() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f32>().prop_map(Value::from),
        "\\PC{0,20}|[0-9a-f:./,-]{0,20}".prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 6, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            inner.prop_map(|value| json!({"subnet": value})),
        ]
    })
}

/// Applies `change` to the members of every object.
fn reshaped(value: Value, change: &impl Fn(Vec<(String, Value)>) -> Vec<(String, Value)>) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| reshaped(item, change)).collect(),
        Value::Object(members) => {
            let members = members.into_iter().map(|(key, value)| (key, reshaped(value, change)));
            change(members.collect()).into_iter().collect()
        }
        other => other,
    }
}

/// The JSON pointer of everything below `value`.
fn places(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        Value::Object(members) => members.iter().map(|(key, value)| (key.clone(), value)).collect(),
        _ => Vec::new(),
    };
    let below = |(key, child): (String, &Value)| {
        places(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

proptest! {
    #![proptest_config(crate::seeded::cases())]

    #[test]
    fn what_is_written_is_what_is_read(config in configs()) {
        let spec = read(config.to_string().as_bytes()).unwrap();
        let (link, ports) = (spec.link.as_ref().unwrap(), spec.ports.as_ref().unwrap());
        let flags = ["isGateway", "ipMasq", "hairpinMode", "snat"].map(|key| config[key] == true);
        prop_assert_eq!([link.is_gateway, link.ip_masq, link.hairpin, ports.snat], flags);
        prop_assert_eq!(&json!(spec.pool().unwrap().sets[0].0[0].subnet), &config["ipam"]["ranges"][0][0]["subnet"]);
        let mappings = ports.mappings.iter().map(|mapping| {
            json!({"protocol": mapping.protocol, "hostPort": mapping.host_port, "containerPort": mapping.container_port})
        });
        prop_assert_eq!(&mappings.collect::<Value>(), &config["runtimeConfig"]["portMappings"]);
    }

    #[test]
    fn case_order_spacing_and_unknown_keys_change_nothing(config in configs(), case in any::<u32>(), extra in values()) {
        let typed = reshaped(config.clone(), &|members| {
            let letter = |(at, c): (usize, char)| if case >> at & 1 == 1 { c.to_ascii_uppercase() } else { c };
            let members = members.into_iter().map(|(key, value)| (key.char_indices().map(letter).collect(), value));
            members.rev().chain([("x-note".into(), extra.clone()), ("gateway".into(), Value::Null)]).collect()
        });
        let saved = format!("\u{feff}{typed:#}\n").replace('\n', "\r\n");
        prop_assert_eq!(read(saved.as_bytes()).unwrap(), read(config.to_string().as_bytes()).unwrap());
    }

    #[test]
    fn a_wrong_value_is_refused_by_the_name_of_its_key(mut config in configs(), place in any::<Index>(), value in values()) {
        let place = place.get(&places(&config)).clone();
        *config.pointer_mut(&place).unwrap() = value;
        if let Err(error) = read(config.to_string().as_bytes()) {
            let key = place.split('/').nth(1).unwrap();
            prop_assert!(error.to_string().contains(key), "{place}: {error}");
        }
    }

    #[test]
    fn no_value_outside_the_envelope_stops_del(mut config in configs(), place in any::<Index>(), value in values()) {
        let mut places = places(&config);
        places.retain(|place| !["/cniVersion", "/name", "/type"].contains(&place.as_str()));
        *config.pointer_mut(place.get::<String>(&places)).unwrap() = value;
        prop_assert!(Config::parse(config.to_string().as_bytes(), None, Command::Del).is_ok());
    }

    #[test]
    fn a_config_cut_short_is_a_syntax_error(config in configs(), cut in any::<Index>()) {
        let text = config.to_string();
        prop_assert!(matches!(read(&text.as_bytes()[..cut.index(text.len())]), Err(Error::Syntax(_))));
    }

    #[test]
    fn the_reserved_ports_of_config_and_settings_add_up(
        mut config in configs(),
        lists in prop::array::uniform3(prop::collection::vec((1..60u16, 0..8u16), 0..4)),
    ) {
        let typed = |list: &[(u16, u16)]| listed(list.iter().map(|(low, more)| format!("{low} - {}", low + more)));
        let [own, node, network] = lists.each_ref().map(|list| typed(list));
        config["reservedPorts"] = own.into();
        let settings = format!("\u{feff}reservedPorts = {node:?}\r\n[networks.apps]\r\nRESERVEDPORTS = {network:?}\r\n");
        let settings = Settings::parse(settings.as_bytes()).unwrap();
        let spec = Config::from_value(config, None, Command::Add).unwrap().spec("", "", &settings).unwrap();
        let reserved = spec.ports.unwrap().reserved;
        for port in 0..70 {
            let is_listed = lists.iter().flatten().any(|(low, more)| (*low..=low + more).contains(&port));
            prop_assert_eq!(reserved.contains(port), is_listed);
        }
        prop_assert_eq!(reserved.to_string().parse::<PortList>(), Ok(reserved));
    }
}

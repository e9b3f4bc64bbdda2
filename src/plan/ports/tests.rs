//! Random histories of claims on one port number, judged at each arrival.

use super::*;
use crate::model::{FORMAT, Ports, Protocol};
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::json;

#[derive(Clone, Debug)]
enum Happening {
    Arrives { socket: Socket, is_alloc: bool, activity: Activity },
    Turns(Index, Activity),
    Leaves(Index),
}

fn histories() -> impl Strategy<Value = Vec<Happening>> {
    let hosts = prop::sample::select(vec!["0.0.0.0", "0.0.0.0", "192.0.2.1", "192.0.2.2", "::"]);
    let socket = (hosts, prop::bool::weighted(0.9)).prop_map(|(host, is_tcp)| Socket {
        protocol: if is_tcp { Protocol::Tcp } else { Protocol::Udp },
        host_ip: host.parse().unwrap(),
        host_port: 80,
    });
    let activity = || prop::sample::select(vec![Activity::Busy, Activity::Idle, Activity::Dead]);
    let happening = prop_oneof![
        3 => (socket, prop::bool::weighted(0.85), activity())
            .prop_map(|(socket, is_alloc, activity)| Happening::Arrives { socket, is_alloc, activity }),
        1 => (any::<Index>(), activity()).prop_map(|(which, activity)| Happening::Turns(which, activity)),
        1 => any::<Index>().prop_map(Happening::Leaves),
    ];
    prop::collection::vec(happening, 1..20)
}

fn record(key: &Key, binding: Binding) -> Record {
    let (host, ports) =
        (crate::model::HostId::default(), Ports { bindings: vec![binding], ..Ports::default() });
    let record =
        json!({"format": FORMAT, "key": key, "boot": "", "created": 0, "host": host, "ports": ports});
    serde_json::from_value(record).unwrap()
}

fn socket_of(record: &Record) -> &Socket {
    &record.bindings()[0].socket
}

fn holders(records: &[Record]) -> Vec<&Record> {
    let claimants = Claimants::of(records);
    records.iter().filter(|record| claimants.holds(record, &record.bindings()[0])).collect()
}

/// One arrival, with the claims before and after it.
struct Arrival<'a> {
    key: &'a Key,
    socket: &'a Socket,
    admission: Admission<'a>,
    before: &'a [Record],
    after: &'a [Record],
    activities: &'a HashMap<Key, Activity>,
}

impl Arrival<'_> {
    fn is(&self, record: &Record, activity: Activity) -> bool {
        self.activities[&record.key] == activity
    }

    fn holds_after(&self, key: &Key) -> bool {
        holders(self.after).iter().any(|holder| holder.key == *key)
    }
}

fn replay(history: Vec<Happening>, check: impl Fn(&Arrival)) {
    let (mut records, mut activities) = (Vec::<Record>::new(), HashMap::new());
    for (time, happening) in (0..).zip(history) {
        match happening {
            Happening::Arrives { socket, is_alloc, activity } => {
                let tail = if is_alloc { "-0000-4000-8000-000000000000" } else { "" };
                let key = Key::new("net", &format!("{time:08}{tail}"), "eth0").unwrap();
                let admission =
                    admit(&Claimants::of(&records), &key, &socket, |rival| activities[&rival.key]);
                let mut after = records.clone();
                if let Admission::First { rank, .. } | Admission::Waits { rank, .. } = admission {
                    let target = SocketAddr::new(socket.host_ip, 80);
                    after.push(record(&key, Binding { socket, target, rank, since: time }));
                }
                activities.insert(key.clone(), activity);
                let (key, socket, activities) = (&key, &socket, &activities);
                check(&Arrival { key, socket, admission, before: &records, after: &after, activities });
                records = after;
            }
            _ if records.is_empty() => {}
            Happening::Turns(which, activity) => {
                activities.insert(which.get(&records).key.clone(), activity);
            }
            Happening::Leaves(which) => drop(records.remove(which.index(records.len()))),
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded::cases())]

    #[test]
    fn no_two_holders_overlap_and_somebody_holds(history in histories()) {
        replay(history, |arrival| {
            for records in [arrival.before, arrival.after] {
                let holders = holders(records);
                assert_eq!(holders.is_empty(), records.is_empty());
                for holder in &holders {
                    let overlapping = holders.iter().filter(|other| socket_of(other).overlaps(socket_of(holder)));
                    assert_eq!(overlapping.count(), 1);
                }
            }
        });
    }

    #[test]
    fn a_holder_with_a_process_keeps_its_port(history in histories()) {
        replay(history, |arrival| {
            for holder in holders(arrival.before) {
                assert!(arrival.holds_after(&holder.key) || !arrival.is(holder, Activity::Busy));
            }
        });
    }

    #[test]
    fn only_two_nomad_allocs_share_a_port_among_the_living(history in histories()) {
        replay(history, |arrival| {
            let clashes = |rival: &Record| {
                socket_of(rival).overlaps(arrival.socket)
                    && !arrival.is(rival, Activity::Dead)
                    && !(arrival.key.is_nomad_alloc() && rival.key.is_nomad_alloc())
            };
            match arrival.admission {
                Admission::Refused { holder } => assert!(clashes(holder.record)),
                _ => assert!(!arrival.before.iter().any(clashes)),
            }
        });
    }

    #[test]
    fn the_newcomer_stands_where_it_was_told(history in histories()) {
        replay(history, |arrival| {
            let first = matches!(arrival.admission, Admission::First { .. });
            assert_eq!(arrival.holds_after(arrival.key), first);
            if let Admission::Waits { behind, .. } = arrival.admission {
                assert!(arrival.is(behind, Activity::Busy) && socket_of(behind).overlaps(arrival.socket));
            }
        });
    }
}

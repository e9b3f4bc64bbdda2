//! One table of configurations goes to allocnet's drop-in names and to the reference plugins,
//! each on a fresh node. What they answer and what they do to the kernel must be the same, except
//! for the differences that a case names and docs/differences.md explains.

#[path = "../support/mod.rs"]
mod support;

mod case;
mod observe;
mod table;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::thread;

use case::{Case, Difference};
use observe::{nothing_left, observe};
use serde_json::Value;
use support::Role;

/// Differences that show in every case, which the comparison allows for by itself.
const EVERYWHERE: [&str; 3] = ["error-codes", "failed-add", "veth-names"];

/// What is wrong with one case, if anything.
fn faults(case: &Case) -> String {
    let (ours, theirs) = thread::scope(|scope| {
        let theirs = scope.spawn(|| observe(case, Role::Reference));
        (observe(case, Role::DropIn), theirs.join().unwrap())
    });
    let aspects: BTreeSet<_> = ours.keys().chain(theirs.keys()).copied().collect();
    let differs = |aspect: &str| {
        let unspecific = aspect == "code" && theirs.get(aspect) == Some(&Value::from(999));
        let undone = aspect == "left by failure" && ours.get(aspect) == Some(&nothing_left());
        ours.get(aspect) != theirs.get(aspect) && !unspecific && !undone
    };
    // Where only one side attached, there is nothing more to compare.
    let differing: Vec<_> = match differs("add") {
        true => vec!["add"],
        false => aspects.into_iter().filter(|aspect| differs(aspect)).collect(),
    };

    let mut faults = String::new();
    for aspect in &differing {
        if !case.differences.iter().any(|known| known.aspect == *aspect) {
            let [ours, theirs] = [&ours, &theirs].map(|seen| seen.get(aspect).unwrap_or(&Value::Null));
            let name = &case.name;
            writeln!(faults, "{name}: {aspect}\n   allocnet: {ours}\n  reference: {theirs}").unwrap();
        }
    }
    for Difference { name, aspect, always } in &case.differences {
        if *always && !differing.contains(aspect) {
            writeln!(faults, "{}: {name} does not show in {aspect}", case.name).unwrap();
        }
    }
    faults
}

fn compare(cases: &[Case]) {
    let faults: String = cases.iter().map(faults).collect();
    assert!(faults.is_empty(), "\n{faults}");
}

macro_rules! groups {
    ($($group:ident),+) => {
        $(
            #[test]
            fn $group() {
                compare(&table::$group());
            }
        )+

        fn all_cases() -> Vec<Case> {
            [$(table::$group()),+].into_iter().flatten().collect()
        }
    };
}

groups!(versions, bridge_keys, ipam_keys, chained_keys, spellings, invalid_configs);

#[test]
fn the_manual_explains_exactly_the_differences_that_show() {
    let manual = include_str!("../../docs/differences.md");
    let explained: BTreeSet<_> = manual
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split_once("` | "))
        .inspect(|(name, rest)| {
            let cells = rest.split('|').filter(|cell| !cell.trim().is_empty());
            assert_eq!(cells.count(), 3, "{name} needs both behaviours and a reason");
        })
        .map(|(name, _)| name)
        .collect();

    let named = all_cases().into_iter().flat_map(|case| case.differences);
    let shown: BTreeSet<_> = named.map(|known| known.name).chain(EVERYWHERE).collect();

    assert_eq!(explained, shown);
}

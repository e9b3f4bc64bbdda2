//! ADD, CHECK and DEL with Nomad's bridge config, contender against contender.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::contender::{Contender, Kind, Workload};
use crate::machine::settle;
use crate::report::Goal::{AtLeast, AtMost, Under};
use crate::report::{Latency, Report};
use crate::samples::{Samples, Timings, timed};
use crate::shortcut;
use crate::support::{Node, Outcome, command};

/// Lets the kernel finish one contender's DEL before the next one's ADD.
const PAUSE: Duration = Duration::from_millis(20);

/// Each entrant cycles through its workloads, at a pace that spreads them over the same stretch of
/// time, and the order changes from round to round.
pub fn interleave(entrants: &[(&Contender, Vec<Workload>)]) -> Vec<Timings> {
    settle();
    let counts = entrants.iter().map(|(_, workloads)| workloads.len());
    let rounds = counts.max().unwrap_or_default();
    let mut all = vec![Timings::default(); entrants.len()];
    for round in 0..rounds {
        let mut order: Vec<_> = entrants.iter().zip(&mut all).collect();
        order.rotate_left(round % entrants.len());
        for ((contender, workloads), timings) in order {
            let done = timings.add.0.len();
            if done * rounds <= round * workloads.len() {
                sleep(PAUSE);
                contender.cycle(&workloads[done], timings);
            }
        }
    }
    all
}

fn contenders() -> Vec<Contender> {
    Kind::installed().into_iter().map(Contender::new).collect()
}

/// The peers get one turn for every `share` of allocnet's, to keep the run short.
fn measure(report: &mut Report, all: &[Contender], present: usize, rounds: usize, share: usize) {
    let entrants = all.iter().map(|contender| {
        let share = if contender.kind.is_allocnet() { 1 } else { share };
        (contender, contender.workloads(rounds.div_ceil(share)))
    });
    let timings = interleave(&entrants.collect::<Vec<_>>());
    for (contender, timings) in all.iter().zip(timings) {
        report.latencies.push(Latency { kind: contender.kind, present, timings });
    }
}

pub fn up_to_a_hundred(report: &mut Report, rounds: usize) {
    let all = contenders();
    measure(report, &all, 0, rounds, 5);
    all.iter().for_each(|contender| contender.fill(100));
    measure(report, &all, 100, rounds, 5);
    compare_at_a_hundred(report);
    for contender in &all {
        let figures = contender.metered_cycle(&contender.workloads(1)[0], peak_memory);
        let peak = figures.into_iter().flatten().fold(0.0, f64::max);
        let measure = format!("Peak memory of a process, 100 present: {}", contender.kind);
        if contender.kind.is_allocnet() {
            report.target(&measure, Under(5.0), peak, " MiB");
        } else {
            report.figure(&measure, peak, " MiB");
        }
    }
}

fn compare_at_a_hundred(report: &mut Report) {
    for (verb, ours, peer, goal) in [
        ("ADD", Kind::Native, Kind::Reference, 35.0),
        ("CHECK", Kind::Native, Kind::Reference, 15.0),
        ("DEL", Kind::Native, Kind::Reference, 6.0),
        ("ADD", Kind::DropIn, Kind::Reference, 18.0),
        ("CHECK", Kind::DropIn, Kind::Reference, 8.0),
        ("DEL", Kind::DropIn, Kind::Reference, 4.0),
        ("ADD", Kind::Native, Kind::Netavark, 15.0),
    ] {
        let median = |kind| {
            let mut latencies = report.latencies.iter();
            let latency = latencies.find(|row| (row.kind, row.present) == (kind, 100));
            let mut verbs = latency.unwrap().timings.by_verb().into_iter();
            verbs.find(|(name, _)| *name == verb).unwrap().1.median()
        };
        let ratio = median(peer) / median(ours);
        let measure = format!("{verb}, 100 present: {ours} against {peer}");
        report.target(&measure, AtLeast(goal), ratio, "x");
    }
}

/// In MiB. GNU time starts the process, because a child of ours would inherit our own peak.
fn peak_memory(node: &Node, inner: &mut Command, input: &str) -> (f64, Outcome) {
    let mut time = command("time");
    time.args(["--format=%M", "--output=/run/peak"])
        .arg(inner.get_program())
        .args(inner.get_args())
        .envs(inner.get_envs().filter_map(|(key, value)| Some((key, value?))));
    let outcome = node.spawn(&mut time).feed(input.as_bytes()).finish().success();
    let kibibytes: f64 = node.read("/run/peak").trim().parse().unwrap();
    (kibibytes / 1024.0, outcome)
}

pub fn at_a_thousand(report: &mut Report, rounds: usize) {
    let all = contenders();
    for contender in &all {
        let (took, ()) = timed(|| shortcut::fill(contender, 1000));
        eprintln!("filled {} in {:.0} s", contender.kind, took / 1e3);
        contender.prove();
    }
    measure(report, &all, 1000, rounds, 10);
}

pub fn burst(report: &mut Report, rounds: usize) {
    let kinds = [Kind::Native, Kind::DropIn, Kind::Reference];
    let mut samples = kinds.map(|_| Samples::default());
    let mut finished = Vec::new();
    for _ in 0..rounds.div_ceil(40) {
        for (kind, samples) in kinds.iter().zip(&mut samples) {
            let contender = Contender::new(*kind);
            let workloads = contender.workloads(100);
            settle();
            samples.push(timed(|| contender.add_concurrently(&workloads, 8)).0);
            // Taking a node down would disturb the next one's turn.
            finished.push(contender);
        }
    }
    let medians = samples.map(|samples| samples.median());
    for (kind, median) in kinds.iter().zip(medians) {
        report.figure(&format!("100 ADDs, 8 at a time: {kind}"), median, " ms");
    }
    let measure = format!("100 ADDs, 8 at a time: {} against {}", kinds[0], kinds[2]);
    report.target(&measure, AtLeast(40.0), medians[2] / medians[0], "x");
}

pub fn many_mappings(report: &mut Report, rounds: usize) {
    for kind in [Kind::Native, Kind::DropIn] {
        let contender = Contender::new(kind);
        let [few, many] = [(); 2].map(|()| contender.workloads(rounds.div_ceil(5)));
        let widen = |workload: Workload| workload.with_tcp_and_udp(10_000..10_500);
        let many = many.into_iter().map(widen).collect();
        let timings = interleave(&[(&contender, few), (&contender, many)]);
        for ((verb, few), (_, many)) in timings[0].by_verb().iter().zip(timings[1].by_verb()) {
            let measure = format!("{verb} with 1,000 mappings, more than with two: {kind}");
            report.target(&measure, AtMost(50.0), many.median() - few.median(), " ms");
        }
    }
}

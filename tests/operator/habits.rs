//! What every command has in common.

use std::process::Command;

use nix::pty::openpty;

use crate::fixtures::*;

const READERS: [&[&str]; 5] = [&["leases"], &["status"], &["history"], &["doctor"], &["gc", "--dry-run"]];
const HOSTILE: &str = "a\u{1b}[2J\u{9b}31m\u{7f}\u{202e}\tb\nforged\rc";

fn allocnet(args: &[&str]) -> Command {
    let mut allocnet = command(allocnet_bin());
    allocnet.args(args);
    allocnet
}

#[test]
fn a_hostile_job_name_stays_text_in_tables_and_in_json() {
    let (node, network) = nomad_node(Role::Native);
    let (lost, _) = node.lose(node.job(&network, HOSTILE, 8080));
    assert_eq!(node.lease(&lost)["job"], HOSTILE);

    for args in READERS {
        for format in [&[][..], &["--json"]] {
            let Outcome { stdout, stderr, .. } = node.allocnet(&[args, format].concat());
            let all = stdout + &stderr;
            let is_raw = |c: char| c != '\n' && (c.is_control() || c == '\u{202e}');
            assert!(!all.contains(is_raw) && !all.contains("\nforged"), "{args:?} {format:?}: {all:?}");
        }
    }
    for name in ["leases", "history", "doctor"] {
        assert_has(&node.allocnet(&[name]).stdout, &[r"a\u{1b}[2J"]);
    }
    assert!(!node.refuses(&["release", HOSTILE]).contains('\u{1b}'));
}

/// The first of what a command writes to a terminal.
fn on_a_terminal(node: &Node, command: &mut Command) -> String {
    let terminal = openpty(None, None).unwrap();
    node.run(command.stdout(terminal.slave)).ok();
    let mut bytes = [0; 4096];
    let length = nix::unistd::read(&terminal.master, &mut bytes).unwrap();
    String::from_utf8_lossy(&bytes[..length]).into()
}

#[test]
fn colour_is_for_a_terminal_and_not_with_no_color() {
    let (node, network) = nomad_node(Role::Native);
    let _web = node.job(&network, "web", 8080);

    assert!(on_a_terminal(&node, &mut allocnet(&["leases"])).contains("\u{1b}["));
    assert!(on_a_terminal(&node, allocnet(&["leases"]).env("NO_COLOR", "")).contains("\u{1b}["));
    assert!(!on_a_terminal(&node, allocnet(&["leases"]).env("NO_COLOR", "1")).contains('\u{1b}'));
    assert!(!on_a_terminal(&node, &mut allocnet(&["leases", "--json"])).contains('\u{1b}'));
    assert!(!node.says(&["leases"]).contains('\u{1b}'));
}

#[test]
fn a_closed_pipe_is_met_quietly_and_keeps_the_exit_status() {
    let (node, network) = nomad_node(Role::Native);
    node.lose(node.job(&network, "lost", 8080));
    for args in READERS {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);

        let outcome = node.run(allocnet(args).stdout(writer));

        let expected = i32::from(args == ["doctor"]);
        assert_eq!((outcome.status.code(), outcome.stderr.as_str()), (Some(expected), ""), "{args:?}");
    }
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = std::fs::File::create("/dev/full").unwrap();

    let outcome = Node::boot().run(allocnet(&["status"]).stdout(full));

    assert_eq!(outcome.status.code(), Some(1));
    assert_has(&outcome.stderr, &["No space"]);
}

#[test]
fn anybody_but_root_is_told_so_plainly() {
    let node = Node::boot();
    for args in READERS.into_iter().chain([&["release", "web"][..]]) {
        let outcome = node.run(&mut wrapped(&["unshare", "--map-user=1000"], &allocnet(args)));

        assert_eq!((outcome.status.code(), outcome.stdout.as_str()), (Some(1), ""), "{outcome:#?}");
        assert_eq!(outcome.stderr, "allocnet: this command needs root; run it with sudo\n");
    }
}

#[test]
fn looking_changes_nothing_on_a_bare_or_a_damaged_node() {
    let (node, network) = nomad_node(Role::Native);
    let look = || {
        let before = node.snapshot();
        for args in READERS {
            assert!(!node.allocnet(args).stdout.is_empty(), "{args:?}");
        }
        assert_eq!(node.snapshot(), before);
    };
    look();

    let _web = node.job(&network, "web", 8080);
    node.lose(node.job(&network, "lost", 8081));
    node.write(&format!("{CLAIMS}/172.26.64.2"), "");
    node.sh("nft flush ruleset; echo 0 >/proc/sys/net/ipv4/ip_forward");
    look();
}

#[test]
fn the_manual_has_every_subcommand_and_flag() {
    let (node, manual) = (Node::boot(), include_str!("../../docs/commands.md"));
    let help = node.says(&["--help"]);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(names.contains(&"doctor"), "{help}");
    for name in names.into_iter().filter(|name| *name != "help") {
        let is_its_own = |section: &&str| section.lines().next().unwrap().split(' ').any(|word| word == name);
        let section = manual.split("\n## ").find(is_its_own);
        let section = section.unwrap_or_else(|| panic!("the manual has no section on {name}"));
        let help = node.says(&[name, "--help"]);
        let flags = help.lines().filter_map(|line| line.split_whitespace().next());
        for flag in flags.filter(|flag| flag.starts_with("--") && *flag != "--json") {
            assert_has(section, &[flag]);
        }
    }
}

//! The README's commands, as a new user would type them.

use crate::fixtures::*;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

fn commands() -> Vec<&'static str> {
    let blocks = include_str!("../../README.md").split("```sh\n").skip(1);
    blocks.flat_map(|block| block.lines().take_while(|line| *line != "```")).collect()
}

/// CI runs the targets themselves.
#[test]
fn its_make_targets_exist() {
    let targets: Vec<_> = commands().into_iter().filter(|line| line.starts_with("make ")).collect();
    assert!(targets.contains(&"make demo") && targets.contains(&"make test"), "{targets:?}");
    for line in targets {
        let mut make = std::process::Command::new("make");
        make.arg("--dry-run").args(line.split(' ').skip(1)).current_dir(CHECKOUT);
        assert!(make.output().unwrap().status.success(), "{line}");
    }
}

#[test]
fn its_other_commands_work_in_order_on_a_node_with_the_reference_plugins() {
    let node = Node::boot();
    let (reference, executable) = (reference_plugins(), allocnet_bin());
    node.sh(&format!(
        "mkdir -p /run/opt/cni/bin /run/checkout/bin
         cd '{}'; cp {} /run/opt/cni/bin
         cp '{}' /run/checkout/bin/allocnet
         cp -r '{CHECKOUT}/cni-conf' /run/checkout
         mount --bind /run/opt /opt",
        reference.display(),
        DROP_IN_NAMES.join(" "),
        executable.display(),
    ));
    let lines: Vec<_> = commands().into_iter().filter(|line| !line.starts_with("make ")).collect();
    assert!(lines.iter().any(|line| line.contains("install --drop-in")), "{lines:?}");

    for line in lines {
        node.sh(&format!("cd /run/checkout; {}", line.trim_start_matches("sudo ")));
    }

    assert!(node.exists("/opt/cni/config/apps.conflist"));
    node.sh(&format!("cmp /opt/cni/bin/bridge '{}/bridge'", reference.display()));
}

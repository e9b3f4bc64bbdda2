//! A read that fails proves nothing, so nothing is given up on its word.

use super::site::*;
use crate::support::*;

/// `allocnet pool ARGS`, whose `nth` message to Nomad or the kernel cannot be sent.
fn pool_with_fault(node: &Node, args: &str, nth: usize) -> Outcome {
    let mut strace = command("strace");
    strace.args(["-o", "/dev/null", "-e", &format!("inject=sendto:error=ENOBUFS:when={nth}")]);
    node.run(strace.arg(allocnet_bin()).arg("pool").args(args.split(' ')).envs(Site::env()))
}

#[test]
fn a_delete_that_cannot_look_for_late_claims_keeps_the_pool() {
    let site = Site::start();
    for kind in ["10.42.0.0/16", "198.18.0.0/24 --lan --range 198.18.0.100-198.18.0.110"] {
        site.pool(&format!("create mesh {kind}")).ok();
        let last = (1..50).find(|nth| {
            let outcome = pool_with_fault(&site.router, "delete mesh", *nth);
            assert_eq!(site.variables().is_empty(), outcome.status.success(), "{nth}: {outcome:#?}");
            outcome.status.success()
        });
        assert!(last > Some(3), "{last:?}");
    }
}

#[test]
fn a_repeated_leave_releases_no_block_while_its_rules_remain() {
    let site = Site::start();
    site.pool("create mesh 10.42.0.0/16").ok();
    let member = site.member("198.18.0.11");
    let (node, daemon) = (&member.node, site.daemon(&member, "--pool mesh"));
    let has_rules = || node.sh("nft list tables").contains("allocnet_pool");
    wait_for_blocks(node, 1);
    wait_until("the pool has its table", has_rules);
    drop(daemon);
    // As after a `pool leave` that was killed once it had saved the state.
    node.sh(r#"sed -i 's/"joined":true/"joined":false/' /var/lib/allocnet/pools/mesh/state.jsonl"#);

    let last = (1..200).find(|nth| {
        let outcome = pool_with_fault(node, "leave mesh", *nth);
        assert!(!(site.blocks("mesh").is_empty() && has_rules()), "{nth}: {outcome:#?}");
        outcome.status.success()
    });

    assert!(last > Some(1), "{last:?}");
    assert!(site.blocks("mesh").is_empty());
}

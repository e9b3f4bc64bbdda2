//! A second runtime: containerd's `ctr run --cni`.

use crate::lab::{example_network, log_to};
use crate::support::{
    HOST_V4, Network, Node, OUTSIDE_V4, PATIENCE, Role, alloc_id, command, shell, wait_until,
};

const IMAGE: &str = "localhost/busybox:test";

/// An image archive whose one layer holds the machine's static busybox.
const BUILD_IMAGE: &str = r#"
mkdir -p /run/image/root/bin; cd /run/image
cp "$(command -v busybox)" root/bin
tar -C root -cf layer.tar .
cat >config.json <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -d' ' -f1)"]}}
END
echo '[{"Config": "config.json", "RepoTags": ["IMAGE"], "Layers": ["layer.tar"]}]' >manifest.json
tar -cf image.tar layer.tar config.json manifest.json
ctr images import --snapshotter native image.tar
"#;

/// containerd keeps its socket under /run and its data under /var/lib, which are the node's own.
const CONFIG: &str = r#"
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"#;

/// `ctr` looks for plugins in /opt/cni/bin alone, and runc wants a cgroup file system.
fn prepare(node: &Node, network: &Network) {
    node.sh(&format!(
        "mount -n -t cgroup2 cgroup2 /sys/fs/cgroup
         mkdir -p /run/opt/cni/bin; cp -L {0}/allocnet /run/opt/cni/bin; mount -n --bind /run/opt /opt
         for name in $(ls {0}); do [ $name = allocnet ] || ln -s allocnet /opt/cni/bin/$name; done
         rm -rf /etc/cni",
        node.allocnet_plugins().display()
    ));
    node.write("/etc/cni/net.d/10.conflist", network.conflist.to_string());
    node.write("/etc/containerd/config.toml", CONFIG);
}

fn container_is_attached_and_released(network: &Network) {
    let node = Node::boot();
    prepare(&node, network);
    let log = node.disk().join("containerd.log");
    let _containerd = node.spawn(log_to(&mut command("containerd"), &log));
    wait_until("containerd answers", || node.run(&mut shell("ctr version")).status.success());
    node.sh(&BUILD_IMAGE.replace("IMAGE", IMAGE));
    let _peer = node.outside().serve(7000, "outside");

    // The container calls out, then tells one visitor what it heard.
    let script = format!(
        "heard=$(busybox nc {OUTSIDE_V4} 7000 </dev/null)
         busybox nc -l -p 80 -e busybox printf '%s' \"$heard\""
    );
    let cgroup = format!("/allocnet-test-{}", alloc_id());
    let mut ctr = command("ctr");
    ctr.args(["run", "--rm", "--cni", "--snapshotter", "native"])
        .args(["--cpu-shares", "0", "--cgroup", &cgroup])
        .args([IMAGE, "web", "/bin/busybox", "sh", "-ec", &script]);
    let container = node.spawn(&mut ctr);

    let mut answer = None;
    wait_until("the container answers", || {
        let leases = node.leases();
        let cidr = leases.first().and_then(|lease| lease["addresses"][0].as_str());
        let address = cidr.and_then(|cidr| cidr.split('/').next()?.parse().ok());
        answer = address.and_then(|address| node.host().try_tcp(address, 80, PATIENCE / 3).ok());
        answer.is_some() || !container.is_running()
    });
    container.finish().ok();

    let heard = answer.unwrap();
    assert_eq!((&*heard.name, heard.client), ("outside", HOST_V4));
    assert!(node.leases().is_empty());
    assert!(node.veths().is_empty());
}

#[test]
fn container_is_attached_and_released_natively() {
    let network = Network::new(Role::Native, example_network("apps"));
    container_is_attached_and_released(&network);
}

#[test]
fn container_is_attached_and_released_by_the_drop_in() {
    container_is_attached_and_released(&Network::nomad(Role::DropIn));
}

#!/bin/sh
# The units under systemd. The first boot installs them, and the second shows them at work.
# shellcheck source=tests/vm/guest/workloads.sh
. ./workloads.sh
GC=allocnet-gc.service
DAEMON=allocnet-daemon.service
export SYSTEMD_BUS_TIMEOUT=20min

property() {
    systemctl show --value -p "$2" "$1"
}

has_lease() {
    [ -e "/var/lib/allocnet/attachments/nomad:$(id_of "$1"):eth0.json" ]
}

is_freed() {
    ! has_lease "$1"
}

has_rules() {
    nft list ruleset | grep -q "$1"
}

install_units() {
    ./allocnet install --drop-in
    expect "gc's unit" enabled "$(systemctl is-enabled $GC)"
    expect "the daemon's unit" disabled "$(systemctl is-enabled $DAEMON)"
    systemctl enable $DAEMON
    # The daemon starts only if its sandbox allows the packet socket of a reattached LAN alloc's probe.
    mkdir /etc/systemd/system/$DAEMON.d
    printf '[Service]\nExecStartPre=/usr/bin/perl -e "socket(S, 17, 2, 0) or die"\n' >/etc/systemd/system/$DAEMON.d/probe.conf
    attach 8001
    echo "vm: units: installed under $(systemctl --version | head -1)"
}

check_order() {
    expect "gc's result" success "$(property $GC Result)"
    is_freed 8001 || fail "gc left the lease of the last boot"
    [ "$(property firewalld ExecMainExitTimestampMonotonic)" -le "$(property $GC ExecMainStartTimestampMonotonic)" ] ||
        fail "gc did not wait for the firewall"
    ended=$(property $GC ExecMainExitTimestampMonotonic)
    for runtime in nomad containerd docker; do
        [ "$ended" -le "$(property $runtime ExecMainStartTimestampMonotonic)" ] ||
            fail "$runtime did not wait for gc"
    done
    echo "vm: units: gc ran after the firewall and before Nomad, containerd and Docker"
}

# check_sight WHO FIRST: WHO must free the alloc FIRST, and keep the next two, of which one has
# only a path and the other only a process.
check_sight() {
    dead=$2 idle=$(($2 + 1)) pathless=$(($2 + 2))
    for alloc in $dead $idle $pathless; do
        attach "$alloc"
    done
    serve $pathless
    ip netns delete "$(id_of $pathless)"
    ip netns delete "$(id_of "$dead")"
    wait_until "$1" is_freed "$dead"
    for alloc in $idle $pathless; do
        has_lease "$alloc" || fail "$1 freed the live $alloc"
    done
    nft flush ruleset
    wait_until "$1" has_rules $pathless
    wait_until answers $pathless
    echo "vm: units: $1 freed a dead attachment, kept the live ones and repaired a flush"
}

daemon() {
    "$@"
}

gc() {
    systemctl start $GC || fail "gc's unit failed"
    "$@"
}

check_upgrade_and_removal() {
    systemctl start $DAEMON
    before=$(property $DAEMON MainPID)
    cp allocnet /run/newer
    echo >>/run/newer
    /run/newer install
    cmp /run/newer "/proc/$(property $DAEMON MainPID)/exe" || fail "the daemon $before was not restarted"
    "$BIN/allocnet" uninstall --force
    for unit in $GC $DAEMON; do
        expect "$unit" "not-found inactive" "$(property "$unit" LoadState) $(property "$unit" ActiveState)"
    done
    echo "vm: units: an upgrade restarted the daemon, and uninstall removed both units"
}

host_up
if [ ! -e "$BIN/allocnet" ]; then
    install_units
else
    check_order
    check_sight daemon 8010
    expect "the daemon's restarts" 0 "$(property $DAEMON NRestarts)"
    systemctl stop $DAEMON
    check_sight gc 8020
    check_upgrade_and_removal
fi

#!/bin/sh
# PID 1 of a test node, in new namespaces. $1 is the node's disk. It prints its PID as the test
# sees it, and powers the node off when its standard input closes.
set -eu
[ $$ = 1 ]
disk=$1
read -r outer_pid _ </proc/self/stat

mount -n -t proc proc /proc
mount -n -t sysfs sysfs /sys
mount -n -t tmpfs -o mode=755 tmpfs /run
mkdir -p /run/netns /run/node/etc /run/node/work "$disk/var-lib" "$disk/etc-allocnet"
mount -n --bind "$disk/var-lib" /var/lib

# /etc forgets at a reboot, except for /etc/allocnet. Only the real root can write in its folders.
if ! mount -n -t overlay -o lowerdir=/etc,upperdir=/run/node/etc,workdir=/run/node/work overlay /etc 2>/dev/null; then
    cp -a /etc/. /run/node/etc 2>/dev/null || true # Some files are for the real root only.
    mount -n --bind /run/node/etc /etc
fi
mkdir -p /etc/allocnet
mount -n --bind "$disk/etc-allocnet" /etc/allocnet

cat /proc/sys/kernel/random/uuid >/run/node/boot_id
mount -n --bind /run/node/boot_id /proc/sys/kernel/random/boot_id

# A new namespace may inherit these from the machine.
echo 0 >/proc/sys/net/ipv4/ip_forward
echo 0 >/proc/sys/net/ipv6/conf/all/forwarding

# The kernel reports carrier up to a second late if both ends of a veth have the same index.
: >/run/node/outside
unshare --net=/run/node/outside true
ip link add uplink type veth peer name eth0 index 100 netns /run/node/outside

# configure DEVICE HOST_PART
# shellcheck disable=SC2016 # The inner shell expands these.
configure='ip -batch - <<END
link set lo up
link set $1 addrgenmode none
address add 192.0.2.$2/24 dev $1
address add 198.51.100.$2/24 dev $1
address add fe80::$2/64 dev $1 nodad
address add 2001:db8:1::$2/64 dev $1 nodad
address add 2001:db8:2::$2/64 dev $1 nodad
link set $1 up
END'
nsenter --net=/run/node/outside sh -c "$configure" sh eth0 1
sh -c "$configure" sh uplink 10
ip -batch - <<END
route add default via 192.0.2.1
route add default via 2001:db8:1::1
END

echo "$outer_pid"
# Waiting for a child also reaps the node's orphans.
cat >/dev/null
exit 0

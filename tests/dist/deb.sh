#!/usr/bin/env bash
# The life of the package $1 under the real dpkg. This runs as PID 1 of new namespaces, and every
# folder that dpkg writes to is an overlay that ends with them.
set -euo pipefail
[[ $$ == 1 ]]
# shellcheck source=tests/dist/checks.sh
. tests/dist/checks.sh
BIN=/opt/cni/bin

mount -n -t tmpfs tmpfs /run
cp "$1" /run/allocnet.deb
for folder in /etc /usr /var /opt /lib; do
    [[ ! -L $folder ]] || continue
    mkdir -p "/run/overlay$folder"/{upper,work}
    mount -n -t overlay overlay "$folder" \
        -o "lowerdir=$folder,upperdir=/run/overlay$folder/upper,workdir=/run/overlay$folder/work"
done
rm -rf $BIN /var/lib/{allocnet,cni} /etc/allocnet
mkdir -p $BIN
echo original >$BIN/bridge

package() {
    # Slim images tell dpkg to skip manuals.
    dpkg --no-triggers --force-unsafe-io --path-include='*' "$@"
}

expect_in "the advice" "allocnet install" "$(package --install /run/allocnet.deb)"
expect "dpkg's verification" "" "$(dpkg --verify allocnet)"
expect "the plugins" bridge "$(ls $BIN)"
expect "systemd's complaints" "" "$(systemd-analyze verify --man=no allocnet-{gc,daemon}.service 2>&1 | grep allocnet)"
expect_in "the boot unit" "ExecStart=/usr/bin/allocnet gc" "$(cat /lib/systemd/system/multi-user.target.wants/allocnet-gc.service)"
expect_in "the manual" "uninstall" "$(zcat /usr/share/man/man1/allocnet.1.gz)"
expect_in "the manual" "Change nothing" "$(zcat /usr/share/man/man1/allocnet-gc.1.gz)"
# shellcheck disable=SC2016 # The inner shell expands it.
expect "the completion" --drop-in "$(bash -c '
    . /usr/share/bash-completion/completions/allocnet
    COMP_WORDS=(allocnet install --dro) COMP_CWORD=2
    _allocnet allocnet --dro install
    echo "${COMPREPLY[*]}"')"

allocnet install --drop-in
attach_and_reach $BIN/allocnet

echo "older" >>$BIN/allocnet
package --install /run/allocnet.deb
cmp /usr/bin/allocnet $BIN/allocnet || fail "the upgrade left the plugin as it was"

refusal=$(package --remove allocnet 2>&1) && fail "the package was removed under a live attachment"
expect_in "the refusal" "web [172.27.0.2/24]" "$refusal"
expect "the link" allocnet "$(readlink $BIN/bridge)"

plugin $BIN/allocnet DEL
package --purge allocnet
expect "the plugins" "bridge original" "$(ls -A $BIN) $(cat $BIN/bridge)"
expect "what is left" "" "$(find /run/overlay -name '*allocnet*' ! -type c)"

#!/bin/sh
# The kernel tests, with the features that the development machine's kernel may lack.
export CI=true ALLOCNET_TEST_VLANS=1 ALLOCNET_BIN=/vm/allocnet REFERENCE_PLUGINS=/reference/lib/cni
echo "vm: kernel: Linux $(uname -r)"

# A filter that matches nothing would test nothing, silently.
./kernel-tests --list >/run/tests
while read -r filter; do
    grep -qF "$filter" /run/tests || { echo "no kernel test matches $filter" && exit 1; }
done <filters

./sctp-tests
xargs ./kernel-tests --test-threads 2 <filters

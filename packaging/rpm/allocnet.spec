# scripts/dist lays the files out in the folder `tree`, and runs rpmbuild in the repository's root.

# The executable is finished, and may be for another processor.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# The same commit gives the same package.
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: allocnet
Version: %{package_version}
Release: 1
Summary: CNI plugin for Nomad that survives reboots and skipped DELs
# rpm requires the field. This is SPDX's word for "not stated".
License: NOASSERTION
AutoReqProv: no

%description
One static executable for bridge, IPAM, port mapping and firewall rules, with
leases keyed by allocation ID, an address guard, and address pools that span
a cluster or a LAN. This package frees stale leases at each boot.
"allocnet install" puts the plugin where Nomad finds it.

%install
cp -a "%{tree}/." "%{buildroot}"

%files
/usr/bin/allocnet
/usr/lib/systemd/system/allocnet-*.service
/usr/lib/systemd/system/multi-user.target.wants/allocnet-gc.service
/usr/share/bash-completion/completions/allocnet
/usr/share/fish/vendor_completions.d/allocnet.fish
/usr/share/zsh/site-functions/_allocnet
%doc /usr/share/doc/allocnet
%doc /usr/share/man/man1/allocnet*
%license /usr/share/licenses/allocnet

%post
# The scripts are the deb's. rpm passes how many versions will be installed, where dpkg passes words.
if [ "$1" = 1 ]; then set -- configure; else set -- configure earlier-version; fi
%include packaging/debian/postinst

%preun
if [ "$1" = 0 ]; then set -- remove; else set -- upgrade; fi
%include packaging/debian/prerm

%postun
if [ "$1" = 0 ]; then set -- remove; else set -- upgrade; fi
%include packaging/debian/postrm

#!/usr/bin/env bash
# A machine with Docker and podman. Runs in its folder, as process 1 of its own PID, mount and network namespaces, so
# that killing it kills its containers too. It writes no file, sysctl or cgroup of the real machine.
set -euo pipefail
: "${PROGRAMS:?}" "${MOUNTS:?}" "${USER_ID:?}"
deb=$PROGRAMS/deb

ip link set lo up
mkdir sys stash
mount -t sysfs -o ro sysfs sys
mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount --rbind sys /sys
findmnt -Rrno TARGET /sys/fs/cgroup | sort -u | xargs -n1 mount -o remount,bind,ro
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi # crun refuses hybrid mode
for path in /run /var/lib /var/cache /var/tmp /dev/shm /dev/net; do
  if [[ -d $path ]]; then mount -t tmpfs tmpfs $path; fi
done
mknod -m 666 /dev/net/tun c 10 200 # as udev makes it, for rootless podman's network
mkdir -p /run/etc/{upper,work} /var/lib/bin /var/lib/cni # without the last, rootless podman hides all of /var/lib
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc

# Root's home may hold the Python and the tools. In here it has nothing else, and the ordinary user can reach them.
IFS=: read -ra folders <<<"$MOUNTS"
mount -t tmpfs -o mode=755 tmpfs stash
for folder in "${folders[@]}"; do
  if [[ $folder == /root/* ]]; then mkdir -p "stash${folder#/root}" && mount --bind "$folder" "stash${folder#/root}"; fi
done
mount --rbind stash /root
mount --make-rshared /

echo "runner:x:$USER_ID:$USER_ID::/var/lib/runner:/bin/sh" >>/etc/passwd
echo "runner:x:$USER_ID:" >>/etc/group
echo "runner:200000:65536" | tee /etc/subuid >/etc/subgid
install -d -m 700 -o runner -g runner /var/lib/runner "/run/user/$USER_ID"
# podman starts its helpers without LD_LIBRARY_PATH.
echo "$deb"/usr/lib/*-linux-gnu >/etc/ld.so.conf.d/engines.conf
ldconfig -X
for name in iptables ip6tables; do
  printf '#!/bin/sh\nXTABLES_LIBDIR=%s exec %s %s "$@"\n' \
    "$(echo "$deb"/usr/lib/*/xtables)" "$deb/usr/sbin/xtables-nft-multi" $name >/var/lib/bin/$name
done

# The images hold next to nothing: every container sees this machine's /usr and Pythons, read-only.
jq -n --arg folders "$MOUNTS" \
  '[$folders | split(":")[] | {destination: ., source: ., type: "bind", options: ["rbind", "ro"]}]' >/var/lib/mounts.json
cat >/var/lib/bin/runc <<SH
#!/bin/sh
for word; do
  if [ "\$before" = --bundle ]; then
    config=\$($PROGRAMS/env/bin/jq --slurpfile more /var/lib/mounts.json '.mounts += \$more[0]' "\$word/config.json")
    printf %s "\$config" >"\$word/config.json"
  fi
  before=\$word
done
exec $deb/usr/bin/crun --cgroup-manager=disabled "\$@"
SH
chmod +x /var/lib/bin/*

rm -rf /etc/containers /etc/docker
mkdir /etc/containers
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
printf '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n' >/etc/containers/registries.conf
cat >/etc/containers/containers.conf <<TOML
[containers]
cgroups = "disabled"
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
conmon_path = ["$deb/usr/bin/conmon"]
helper_binaries_dir = ["$deb/usr/lib/podman", "$deb/usr/bin"]
runtime = "crun"
runtimes = {crun = ["/var/lib/bin/runc"]}
TOML

# The containerd that dockerd would start makes a folder under /opt.
echo 'disabled_plugins = ["opt", "cri", "cgroups"]' >containerd.toml
containerd --config containerd.toml >containerd.log 2>&1 &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.05; done
while :; do # as a service manager would
  dockerd --host "unix://$PWD/docker.sock" --host unix:///run/docker.sock --group runner \
    --containerd /run/containerd/containerd.sock --default-ulimit nofile=1024:1024 >>dockerd.log 2>&1 || true
  sleep 2
done &
touch booted
wait

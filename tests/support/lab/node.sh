#!/usr/bin/env bash
# One node: a kubelet and its containerd. Runs in the node's folder, as process 1 of its own PID and mount
# namespaces, so that killing it kills its pods too. It writes no sysctl or cgroup of the machine.
set -euo pipefail
: "${NAME:?}" "${API:?}" "${BRIDGE:?}" "${SUBNET:?}" "${PORT:?}" "${MOUNTS:?}" "${IMAGES:?}" "${CNI:?}" "${PAUSE:?}"

mkdir sys cni
mount -t sysfs -o ro sysfs sys
mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount --rbind sys /sys
findmnt -Rrno TARGET /sys/fs/cgroup | sort -u | xargs -n1 mount -o remount,bind,ro
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi # crun refuses hybrid mode
for path in /run /var/lib /var/log; do mount -t tmpfs tmpfs $path; done
# Each node's own, for what pods keep there.
[[ $PWD == /var/tmp/* ]] || mount -t tmpfs tmpfs /var/tmp
for path in /proc/sys/vm /proc/sys/kernel; do mount --bind -o ro $path $path; done
# The kubelet insists on these values: show it private files.
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1; do
  file=$(mktemp -p /run) && echo "${setting#*=}" >"$file" && mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

printf '#!/bin/sh\nexec %s --cgroup-manager=disabled "$@"\n' "$(command -v crun)" >crun
chmod +x crun
ctr oci spec | jq --arg folders "$MOUNTS" 'del(.process.rlimits, .linux.cgroupsPath)
  | .mounts += [$folders | split(":")[] | {destination: ., source: ., type: "bind", options: ["rbind", "ro"]}]' >spec.json
cat >cni/10.conflist <<JSON
{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "$BRIDGE",
 "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "$SUBNET"}}]}
JSON
cat >containerd.toml <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.monitor.v1.cgroups"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {bin_dir = "$CNI", conf_dir = "$PWD/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$PWD/spec.json"
options = {BinaryName = "$PWD/crun"}
TOML
cat >kubelet.yaml <<YAML
kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
port: $PORT
healthzPort: 0
clusterDNS: [$API]
clusterDomain: cluster.local
resolvConf: ""
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {}
imageGCHighThresholdPercent: 100
nodeLeaseDurationSeconds: 8
volumePluginDir: /run/flex
featureGates: {KubeletInUserNamespace: true}
YAML

containerd --config containerd.toml >containerd.log 2>&1 &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.05; done
ctr -n k8s.io images import "$IMAGES/all.tar" >/dev/null
kubelet --config kubelet.yaml --kubeconfig "$KUBECONFIG" --hostname-override "$NAME" --node-ip "$API" \
  --node-labels "$LABELS" ${TAINTS:+--register-with-taints "$TAINTS"} >kubelet.log 2>&1 &
wait

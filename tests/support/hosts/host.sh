#!/usr/bin/env bash
# One host, with a root folder of its own. Runs in the host's folder, as process 1 of its own namespaces, so that killing
# it kills all that runs on it. It prints its process id, waits for a line that says that it has a cable, and prints
# "ready" once its servers listen. It writes no sysctl or cgroup of the machine.
set -euo pipefail
: "${NAME:?}" "${ADDRESS:?}" "${LAYERS:?}" "${MOUNTS:?}" "${SERVERS?}" "${GPUS:?}"
umask 22
read -r pid _ </proc/self/stat
echo "$pid"

await_port() {
  until { : <"/dev/tcp/$1/$2"; } 2>/dev/null; do
    ((SECONDS < 100)) || { echo "nothing listens on $1:$2" >&2 && exit 1; }
    sleep 0.02
  done
}
serve() { "$@" </dev/null >>"/var/log/${1##*/}.log" 2>&1 & }
runs() { [[ " $SERVERS " == *" $1 "* ]]; }

# The homes, /var/tmp, /var/log and Slurm's state are its disk, which outlasts a reboot. The rest is in memory.
mount -t tmpfs -o mode=755 tmpfs root
mkdir -p root/{usr,etc,dev,proc,sys,tmp,home,root,shared,var,old} root/run/{sshd,munge,lock,.{usr,etc}/{upper,work},.empty}
chmod 1777 root/tmp root/run/lock
ln -s usr/{bin,sbin,lib,lib64} root/
mount -t overlay -o "lowerdir=${LAYERS//:/\/usr:}/usr:/usr,upperdir=root/run/.usr/upper,workdir=root/run/.usr/work" overlay root/usr
mount -t overlay -o "lowerdir=../etc:/etc:${LAYERS//:/\/etc:}/etc,upperdir=root/run/.etc/upper,workdir=root/run/.etc/work" overlay root/etc
rm -f root/etc/profile.d/* root/etc/slurm/plugstack.conf
mount -t tmpfs -o mode=755 tmpfs root/usr/local
mkdir root/usr/local/bin
mount --rbind /dev root/dev
mount -t tmpfs tmpfs root/dev/shm
mount -t proc proc root/proc
mount -t sysfs -o ro sysfs root/sys
mount -t tmpfs -o ro tmpfs root/sys/fs/cgroup # there are no cgroups, but container runtimes want a mount here
mount --bind var root/var
mount --bind ../shared root/shared
for home in home/*; do mkdir "root/$home" && mount --bind "$home" "root/$home"; done
IFS=: read -ra folders <<<"$MOUNTS"
for folder in "${folders[@]}"; do
  mkdir -p "root$folder"
  if [[ $(stat -Lc %A "$folder") == *r?[xt] ]]; then
    mount --bind -o ro "$folder" "root$folder"
  else # An overlay has the mode of its top layer, which lets the users in.
    mount -t overlay -o "lowerdir=root/run/.empty:$folder" overlay "root$folder"
  fi
done
cp -p key root/run/host_key
cd root
pivot_root . old
cd /
umount --lazy /old
rmdir /old

hostname "$NAME"
read -r _
ip -batch - <<<"link set lo up
link set eth0 up
address add $ADDRESS/24 dev eth0"

if runs sshd; then serve /usr/sbin/sshd -D -e -f /etc/ssh/lab_sshd_config; fi
if runs slurmctld || runs slurmd; then
  serve munged --foreground --force --seed-file=/run/munge/seed
  until [[ -S /run/munge/munge.socket.2 ]]; do kill -0 $! && sleep 0.01 || exit; done
fi
if runs slurmctld; then
  serve slurmctld -D
  await_port "$NAME" 6817
fi
if runs slurmd; then
  for ((i = 0; i < GPUS; i++)); do mknod "/run/gpu$i" c 1 3; done
  # Slurm can do without cgroups only from release 24 on. Before, it is content with a version that it never uses.
  if [[ $(slurmd -V) =~ \ 2[0-3]\. ]]; then plugin=cgroup/v1; else plugin=disabled; fi
  echo "CgroupPlugin=$plugin" >/etc/slurm/cgroup.conf
  serve slurmd -D -b
  await_port "$NAME" 6818
fi
if runs sshd; then await_port 127.0.0.1 22; fi
echo ready
sleep infinity &
wait

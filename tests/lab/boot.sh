# PID 1 of a lab node. It sees the host's files through overlays, so nothing it writes reaches them.
set -e
hostname "$NAME"
ip link set lo up
mount -t tmpfs tmpfs /run
for top in etc usr var opt; do
    mkdir -p "$FOLDER/$top/upper" "$FOLDER/$top/work"
    mount -t overlay -o "lowerdir=/$top,upperdir=$FOLDER/$top/upper,workdir=$FOLDER/$top/work" overlay "/$top"
done
rm -rf /etc/docker /etc/nvidia-container-runtime /etc/cdi /usr/local/libexec/swarmhook /var/lib/swarmhook
# Overlays do not nest, so image stores need a plain folder.
for store in docker containers; do
    mkdir -p "$FOLDER/$store" "/var/lib/$store"
    mount --bind "$FOLDER/$store" "/var/lib/$store"
done

mount -t tmpfs tmpfs /dev
while read -r name major minor; do mknod -m 666 "/dev/$name" c "$major" "$minor"; done <<NODES
null 1 3
zero 1 5
full 1 7
random 1 8
urandom 1 9
tty 5 0
nvidiactl 195 255
NODES
mkdir /dev/pts /dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
ln -s pts/ptmx /dev/ptmx
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin

# `docker exec` fails unless every hierarchy is mounted, the named and the unified one too.
mount -t tmpfs tmpfs /sys/fs/cgroup
for controller in $(cut -d: -f2 /proc/self/cgroup); do
    mkdir "/sys/fs/cgroup/${controller#name=}"
    case $controller in name=*) options=none,$controller ;; *) options=$controller ;; esac
    mount -t cgroup -o "$options" cgroup "/sys/fs/cgroup/${controller#name=}"
done
mkdir /sys/fs/cgroup/unified
mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified

ln -sf "$ENGINE"/usr/bin/* "$ENGINE"/usr/sbin/* /usr/local/bin/
mkdir -p /usr/local/lib/docker/cli-plugins
ln -sf "$ENGINE"/usr/libexec/docker/cli-plugins/* /usr/local/lib/docker/cli-plugins/
install "$LAB/systemctl.sh" /usr/local/bin/systemctl
echo "--iptables=false --bridge=none --shutdown-timeout 1" >/etc/lab-dockerd-flags
echo "$NVML" >/etc/ld.so.conf.d/00-lab.conf
ldconfig

touch "$FOLDER/booted"
while :; do sleep 3600 & wait; done

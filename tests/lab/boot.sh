# Builds a lab node's file system in $DISK, and becomes its systemd. The arguments are folders that it may read.
set -e
umask 022
root=$DISK/root

mount_system() {
    mkdir -p "$root"
    mount --bind "$root" "$root"
    cd "$root"
    mkdir -p dev home media mnt proc root run srv sys tmp
    # The machine's programs show through overlays, so nothing that the node writes reaches them.
    for top in bin etc lib lib64 opt sbin usr var; do
        if [ -L "/$top" ]; then
            ln -sfn "$(readlink "/$top")" "$top"
        elif [ -d "/$top" ]; then
            mkdir -p "$top" "$DISK/$top/upper" "$DISK/$top/work"
            mount -t overlay -o "lowerdir=/$top,upperdir=$DISK/$top/upper,workdir=$DISK/$top/work" overlay "$top"
        fi
    done
    # Overlays do not nest, so image stores need a plain folder.
    for store in docker containerd containers; do
        mkdir -p "$DISK/$store" "var/lib/$store"
        mount --bind "$DISK/$store" "var/lib/$store"
    done
    mount -t tmpfs -o mode=755,size=256m tmpfs run
    mount -t tmpfs -o size=512m tmpfs tmp
}

show() {
    mkdir -p "$root$2"
    mount --bind -o ro "$1" "$root$2"
}

# The kernel is the machine's. Only the settings of the node's own network can be written.
mount_kernel() {
    mount -t proc proc proc
    mount --bind proc/sys proc/sys
    mount --bind proc/sys/net proc/sys/net
    mount -o remount,bind,ro proc/sys
    for part in acpi asound bus fs irq scsi sysrq-trigger; do
        [ ! -e "proc/$part" ] || mount --bind -o ro "proc/$part" "proc/$part"
    done
    for part in kcore kmsg; do
        [ ! -e "proc/$part" ] || mount --bind dev/null "proc/$part"
    done
    mount -t tmpfs -o mode=755 tmpfs proc/driver
    cat proc/sys/kernel/random/uuid >"$DISK/boot_id"
    mount --bind -o ro "$DISK/boot_id" proc/sys/kernel/random/boot_id
    mount -t sysfs -o ro sysfs sys
}

mount_cgroups() {
    if [ "$CGROUP_VERSION" = 2 ]; then
        mount -t cgroup2 cgroup2 sys/fs/cgroup
        return
    fi
    # `docker exec` fails unless every hierarchy is mounted, the named and the unified one too.
    mount -t tmpfs -o mode=755 tmpfs sys/fs/cgroup
    for controller in $(cut -d: -f2 proc/self/cgroup); do
        mkdir "sys/fs/cgroup/${controller#name=}"
        case $controller in name=*) options=none,$controller ;; *) options=$controller ;; esac
        mount -t cgroup -o "$options" cgroup "sys/fs/cgroup/${controller#name=}"
    done
    mkdir sys/fs/cgroup/unified
    mount -t cgroup2 cgroup2 sys/fs/cgroup/unified
}

make_devices() {
    mount -t tmpfs -o mode=755,size=16m tmpfs dev
    for device in null:3 zero:5 full:7 random:8 urandom:9; do
        mknod -m 666 "dev/${device%:*}" c 1 "${device#*:}"
    done
    mknod -m 666 dev/tty c 5 0
    mkdir dev/pts dev/shm
    mount -t tmpfs -o size=64m tmpfs dev/shm
    mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
    ln -s pts/ptmx dev/ptmx
}

# A node starts with none of the machine's services, and none of its Docker, NVIDIA software or swarmhook.
install_system() {
    rm -rf /etc/systemd/system /lib/systemd/system/*.target.wants /lib/systemd/system-generators/* /usr/sbin/policy-rc.d \
        /lib/systemd/system/{docker,containerd,nvidia,swarmhook}* /etc/{docker,containerd,cdi,nvidia*} \
        /usr/{,local/}{,s}bin/{docker*,containerd*,nvidia-*,swarmhook*} /usr/lib/*/lib{cuda,nvidia-ml}.so* \
        /usr/local/libexec/swarmhook /usr/lib/swarmhook /var/{lib,log}/swarmhook /var/log/journal
    rm -f /var/lib/man-db/auto-update  # or each dpkg run indexes every manual page
    echo "$NAME" >/etc/hostname
    printf '127.0.0.1 localhost\n' >/etc/hosts
    : >/etc/fstab
    tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
    mkdir -p /etc/systemd/system/multi-user.target.wants
    ln -s /lib/systemd/system/{systemd-journald,dbus}.service /etc/systemd/system/multi-user.target.wants/
}

install_docker() {
    for program in /opt/lab/docker/*; do
        rm -f /usr/{,local/}{,s}bin/"${program##*/}"
        ln -s "$program" /usr/bin/
    done
    ln -sf /usr/bin/dockerd /usr/sbin/  # where Debian's unit looks
    mkdir -p /usr/local/lib/docker/cli-plugins
    [ ! -e /opt/lab/docker/docker-compose ] || ln -sf /opt/lab/docker/docker-compose /usr/local/lib/docker/cli-plugins/
    cp /opt/lab/units/* /lib/systemd/system/
    echo 'DOCKER_OPTS="--iptables=false --bridge=none --shutdown-timeout 1"' >/etc/default/docker
    grep -q ^docker: /etc/group || echo docker:x:2375: >>/etc/group
}

mount_system
make_devices
mount_kernel
mount_cgroups
for folder; do show "$folder" "$folder"; done
show "$DOCKER" /opt/lab/docker
show "$UNITS" /opt/lab/units
show "$NVML" /opt/lab/nvml

pivot_root . mnt
cd /
umount -l /mnt
mount --make-rshared /

# From here on, paths are the node's own.
if [ ! -e /etc/lab ]; then
    install_system
    install_docker
    mkdir /etc/lab
fi
[ ! -e /etc/lab/load-driver ] || sh -e /etc/lab/load-driver
# NVIDIA's unit makes the spec on a node that has it.
if [ -e /etc/lab/nvidia.yaml ] && [ ! -e /etc/systemd/system/nvidia-cdi-refresh.service ]; then
    install -D -m 644 -t /run/cdi /etc/lab/nvidia.yaml
fi
exec env -i container=lab setpriv --bounding-set "$WITHOUT" /lib/systemd/systemd --unit=multi-user.target

#!/bin/bash
# Runs a command as root in a throwaway virtual machine that has two RDMA devices:
#   tests/on_soft_roce.sh COMMAND...
# They are the kernel's Soft-RoCE, so real verbs run: registration, queue pairs, RDMA reads and writes. The guest sees
# this machine's files, and its writes are lost. It has no network but its own. Its CPUs are emulated, so it shows what
# is right, never what is fast.
# It needs Debian's qemu-system-x86, busybox-static, kmod, cpio, iproute2 and ibverbs-providers. The first run downloads
# Debian's kernel package, and keeps what it needs of that in $SOFT_ROCE_CACHE.
set -euo pipefail
cache=${SOFT_ROCE_CACHE:-$HOME/.cache/pyrte-soft-roce}

if [ ! -f "$cache/initrd" ]; then (
    mkdir -p "$cache/boot/bin" && cd "$cache"
    apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $2; exit}')" 2>/dev/null
    dpkg -x linux-image-*.deb kernel && cp kernel/boot/vmlinuz-* vmlinuz
    version=$(ls kernel/lib/modules)
    /sbin/depmod -b kernel "$version"
    /sbin/modprobe -d kernel -S "$version" --show-depends -a virtio_pci 9pnet_virtio 9p overlay dummy crc32_generic \
        rdma_rxe rdma_ucm | awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
        while read -r module; do cp "$module" boot && basename "$module"; done > boot/modules
    cp /bin/busybox boot/bin
    cat > boot/init <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(cat /modules); do insmod "/$module"; done
mkdir /host /changes /new
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /changes && mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t proc proc /new/proc && mount -t sysfs sysfs /new/sys && mount -t devtmpfs dev /new/dev
mkdir /new/dev/shm /new/dev/pts && mount -t tmpfs tmpfs /new/dev/shm && mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
mount -t tmpfs tmpfs /new/run && mkdir /new/run/job && cp /bin/busybox /new/run
mount -t 9p -o trans=virtio,version=9p2000.L job /new/run/job
exec switch_root /new /bin/bash /run/job/script
INIT
    chmod +x boot/init
    (cd boot && find . | cpio --quiet -o -H newc) > initrd.new && mv initrd.new initrd
    rm -r kernel boot linux-image-*.deb
) fi

job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
cat > "$job/script" <<SCRIPT
$(export -p)
PATH=\$PATH:/usr/sbin:/sbin
hostname guest; echo "127.0.0.1 localhost guest" > /etc/hosts; ip link set lo up
for n in 0 1; do
    ip link add ib\$n mtu 9000 type dummy && ip address add 10.79.\$n.1/24 dev ib\$n && ip link set ib\$n up
    rdma link add rxe\$n type rxe netdev ib\$n
done
ulimit -l unlimited
export TEST_ON_SOFT_ROCE=1
cd ${PWD@Q} && ${*@Q} < /dev/null
echo \$? > /run/job/status
exec /run/busybox poweroff -f
SCRIPT
qemu-system-x86_64 -accel tcg,thread=multi -cpu max -smp 2 -m 4G -nic none \
    -display none -monitor none -serial stdio -no-reboot -kernel "$cache/vmlinuz" -initrd "$cache/initrd" \
    -append "console=ttyS0 loglevel=0 panic=-1 mitigations=off" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=$job,mount_tag=job,security_model=none" < /dev/null | sed -u 's/\r//g'
exit "$(cat "$job/status" 2>/dev/null || echo 125)"

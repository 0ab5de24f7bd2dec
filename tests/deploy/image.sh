#!/usr/bin/env bash
# Builds the Containerfile's cpu target as DIR/willis.tar, without a registry: its base is busybox with
# this machine's libraries, and its binary is the given one. Usage: image.sh DIR WILLIS. Run as root.
set -euo pipefail
dir=$(realpath "$1") willis=$(realpath "$2")
cd "$(dirname "$0")/../.."

buildah() {
    unshare --net --mount buildah --root "$dir/images" --runroot "$dir/run" --storage-driver vfs "$@"
}

# Makes an image of the folder of that name.
pack() {
    local container
    container=$(buildah from scratch)
    buildah copy --quiet "$container" "$dir/$1" /
    buildah config --env PATH=/usr/local/bin:/bin "$container"
    buildah commit --quiet --rm "$container" "localhost/$1" >/dev/null
}

install -D /bin/busybox "$dir/base/bin/busybox"
for tool in $(busybox --list | grep -vx busybox); do ln -s busybox "$dir/base/bin/$tool"; done
ldd "$willis" | grep -o '/[^ ]*' | while read -r library; do install -D "$library" "$dir/base$library"; done
pack base
install -D "$willis" "$dir/build/out/bin/willis"
install -D {,"$dir/build"}/etc/ssl/certs/ca-certificates.crt
pack build

image=localhost/willis:$("$willis" --version | sed 's/^willis //; s/+.*//')
buildah build --quiet --pull-never --isolation chroot --file Containerfile --target cpu --tag "$image" \
    --build-arg BASE_IMAGE=localhost/base --build-arg CPU_BUILD=localhost/build . >/dev/null
buildah push --quiet "$image" "docker-archive:$dir/willis.tar:$image"

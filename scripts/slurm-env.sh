#!/bin/sh
# Unpack Debian's Slurm into a folder, for `make test-slurm`. Nothing is installed on the machine.
set -eu

mkdir -p "$1" && cd "$1"
apt-get download slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 libmunge2
for package in *.deb; do dpkg-deb --extract "$package" .; done
rm ./*.deb

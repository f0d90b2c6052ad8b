# An H100 with more and faster memory.
defaults:
  - h100

name: H200
memory_gib: 140
memory_gigabytes_per_second: 4800

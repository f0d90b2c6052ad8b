# An H100 with a slower link inside a node.
defaults:
  - h100

name: H800
node_link: {gigabytes_per_second: 160}

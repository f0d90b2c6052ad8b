#!/bin/sh
# `optimus train` under torchrun. Its arguments are overrides. Run it once on each node:
#
#     DEVICES=2 recipes/torchrun.sh strategy.llm.pp=2
#     NODES=2 NODE_RANK=0 MASTER_ADDR=node0 DEVICES=8 recipes/torchrun.sh strategy.llm.pp=4
#     NODES=2 NODE_RANK=1 MASTER_ADDR=node0 DEVICES=8 recipes/torchrun.sh strategy.llm.pp=4
set -eu

: "${NODES:=1}" "${DEVICES:=2}" "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}" "${MASTER_PORT:=29500}"

exec torchrun \
    --nnodes="$NODES" --nproc-per-node="$DEVICES" --node-rank="$NODE_RANK" \
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
    --module optimus_lightning.cli train \
    trainer.num_nodes="$NODES" trainer.devices="$DEVICES" "$@"

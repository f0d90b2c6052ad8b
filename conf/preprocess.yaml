defaults:
  - train
  - _self_

address: 127.0.0.1:29600
workers: null # one for each core

hydra:
  # A producer leaves nothing behind.
  run:
    dir: .
  output_subdir: null
  help:
    template: |
      usage: optimus preprocess model.name=NAME data.path=FILE [key=value ...]

      Decode, tokenise and reorder training batches for trainers on other nodes, until it is stopped.
      It loads no weights and needs no GPU.

        optimus preprocess model.name=NAME data.path=my.jsonl address=10.0.0.5:29600
        optimus train      model.name=NAME data.path=my.jsonl data.producers=10.0.0.5:29600

      Give it the training run's keys. It reads seed, model.name and data.*, and refuses a trainer whose batches
      would differ. Connections are encrypted, and need the key that its first start writes to data.producer_key.
      Copy that file to the other nodes. Its own keys:
        address   host:port to listen on; 127.0.0.1:29600 by default
        workers   processes that make batches; by default one for each core

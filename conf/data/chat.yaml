_target_: optimus_lightning.data.ChatDataModule
path: null # a file, folder, URL or Hub data set, or a list of them
columns: null # what your own fields hold, such as {picture: image, notes: ignore}
processor: ${model.name}
image_size: 512 # about the most pixels a side; null leaves it to the processor
batch_size: 4 # per device
weights: null # one for each path
val_path: null
val_size: null # rows or a share; null holds out 5%, and at most 256 rows
max_length: 2048
too_long: truncate # or skip
bad_rows: raise # or skip
last_turn_only: false
boxes: auto # or pixels, or keep
video_fps: 2
video_frames: 8 # the most from one video
packing: false
balance: true
seed: ${seed}
workers: null # per device; null takes its spare cores, up to 4
producers: null # the host:port of each `optimus preprocess`
producer_key: ~/.config/optimus-lightning/producer.key
prefetch: 8
producer_timeout: 120
media_root: null
allow_urls: false
encoding: null

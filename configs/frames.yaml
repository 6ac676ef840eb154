# A small frame classifier, on Kaldi data directories that hold feats.scp and ali.scp.
#   lengthwise fit --config frames --data.train data/train --data.val data/dev
# For per-speaker CMVN, or alignments kept elsewhere, give each split as a mapping:
#   train: {path: data/train, cmvn: mean, alignments: exp/tri3_ali/pdf.*.gz}
seed_everything: 0

model:
  class_path: lengthwise.recipes.FrameModel
  init_args:
    channels: 128
    layers: 6
    learning_rate: 0.003

data:
  train: data/train
  val: data/dev
  tokenizer: none
  batch_seconds: 20  # 2000 frames of 10 ms, padding included

trainer:
  max_epochs: 6
  gradient_clip_val: 1.0
  log_every_n_steps: 20

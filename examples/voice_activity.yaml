# Run from the repository's root. `meetings` is a folder of recordings; its RTTM files say who speaks
# when, and a UEM file of the same name which parts are annotated.
seed_everything: 0
model:
  class_path: examples.voice_activity.Detector
data:
  train:
    path: meetings
    annotations: meetings/*.rttm
    window_seconds: 3
  val_fraction: 0.25
  batch_size: 4
trainer:
  max_epochs: 30

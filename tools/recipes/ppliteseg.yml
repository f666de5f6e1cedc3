# Copy this to PaddleSeg's configs/. The stock rate of 0.01 is SGD's, and at the top of what AdamW would take.
# python -m paddle_muon run python tools/train.py --config configs/ppliteseg.yml
_base_: quick_start/pp_liteseg_optic_disc_512x512_1k.yml

optimizer:
  type: Muon

lr_scheduler:
  learning_rate: 0.001

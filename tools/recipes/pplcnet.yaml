# Copy this to PaddleClas's ppcls/configs/. The stock rate of 0.8 is SGD's, so it must change.
# python -m paddle_muon run python tools/train.py -c ppcls/configs/pplcnet.yaml
_BASE_: ImageNet/PPLCNet/PPLCNet_x0_25.yaml

Optimizer:
  name: Muon
  lr:
    learning_rate: 0.004

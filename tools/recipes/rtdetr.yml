# Copy this to PaddleDetection's configs/. AdamW's rate, decay and clip carry over.
# python -m paddle_muon run python tools/train.py -c configs/rtdetr.yml
_BASE_: [rtdetr/rtdetr_r18vd_6x_coco.yml]

OptimizerBuilder:
  optimizer:
    type: Muon

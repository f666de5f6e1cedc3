# Copy this to PaddleDetection's configs/. The stock rate of 0.001 and the L2 carry over.
# python -m paddle_muon run python tools/train.py -c configs/ppyoloe.yml
_BASE_: [ppyoloe/ppyoloe_plus_crn_s_80e_coco.yml]

OptimizerBuilder:
  optimizer:
    type: Muon

# Copy this to PaddleOCR's configs/. The stock rate, betas and L2 carry over.
# python -m paddle_muon run python tools/train.py -c configs/ppocr_det.yml
_BASE_: det/PP-OCRv4/PP-OCRv4_mobile_det.yml

Optimizer:
  name: Muon

# Copy this to PaddleOCR's configs/. The stock rate, betas and L2 carry over.
# python -m paddle_muon run python tools/train.py -c configs/ppocr_rec.yml
_BASE_: rec/PP-OCRv4/PP-OCRv4_mobile_rec.yml

Optimizer:
  name: Muon

# Petrov et al. 2023, Appendix B: three ResNet-50s with equal weights, on 500 images. Set IMAGENET_DIR.
# The paper's ensemble is `mixture`.
# It names neither the images nor n and alpha, so these are every 100th and Cohen et al.'s.
#   certens certify CHECKPOINT... --config imagenet-ensemble --out RUN
data: imagenet
skip: 100
sigma: 1.0
n: 100000
alpha: 0.001
order: 0
threats: [l2]

# Cohen et al. 2019: one ResNet-50, on every 100th validation image (500). Set IMAGENET_DIR.
# For a model trained with other noise, give that as --sigma.
#   certens certify CHECKPOINT --config imagenet-cohen --out RUN
data: imagenet
skip: 100
sigma: 0.5
n0: 100
n: 100000
alpha: 0.001
order: 0
threats: [l2]

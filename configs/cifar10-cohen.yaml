# Cohen et al. 2019: one ResNet-110, on every 20th test image (500).
# The paper has a model for each sigma of 0.12, 0.25, 0.5 and 1: give the checkpoint's as --sigma.
#   certens certify CHECKPOINT --config cifar10-cohen --out RUN
data: cifar10
skip: 20
sigma: 0.25
n0: 100
n: 100000
alpha: 0.001
order: 0
threats: [l2]

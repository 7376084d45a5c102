# A first look: 20 test images and 1,000 samples, which can certify up to 2.4 sigma.
#   certens certify CHECKPOINT... --config quick --out runs/quick
data: cifar10
sigma: 0.25
limit: 20
n: 1000
seed: 0

# Petrov et al. 2023, Appendix B: six ResNet-20s with equal weights, on 1,000 test images. The paper's
# ensemble is `mixture`. It has one for each sigma of 0.25, 0.5 and 1: give the checkpoints' as --sigma.
# It names neither the images nor n and alpha, so these are every 10th and Cohen et al.'s.
#   certens certify CHECKPOINT... --config cifar10-ensemble --out RUN
data: cifar10
skip: 10
sigma: 0.25
n: 100000
alpha: 0.001
order: 0
threats: [l2]

# Mohapatra et al. 2020: first-order certificates for Cohen et al.'s models. n and alpha are the paper's;
# the 500 images are Cohen et al.'s. For a model trained with other noise, give that as --sigma.
#   certens certify CHECKPOINT --config imagenet-first-order --out RUN
data: imagenet
skip: 100
sigma: 0.5
n: 1250000
alpha: 0.001
order: 1
two_sided: false
shares: fixed
threats: [l2, l1, linf, "l2:red"]
# The paper's intervals. `certens solve RUN --estimator adaptive` uses our default on the same samples.
estimator: subgaussian

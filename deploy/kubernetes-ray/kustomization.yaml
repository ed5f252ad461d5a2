# ../kubernetes-cluster, with a Ray cluster for large queries: token authentication is on, usage reporting is
# off, and a second container joins each query pod to it.
#
# Install the KubeRay operator (https://github.com/ray-project/kuberay), create the two Secrets of
# ../kubernetes-cluster/kustomization.yaml, and then, from the root of the checkout:
#   kubectl create secret generic promlake-ray --from-literal=token=$(openssl rand -hex 32)
#   kubectl apply -k deploy/kubernetes-ray
#
# After a change of image, delete Ray's pods, so that they start again with the query nodes' release.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes-cluster
  - raycluster.yaml

patches:
  - path: query-patch.yaml

# One image for Ray and the query nodes: they need the same releases of promlake, Ray and Python.
images:
  - name: promlake
    newName: registry.example.com/promlake  # Built with --build-arg EXTRAS=ray.
    newTag: 0.1.0-ray

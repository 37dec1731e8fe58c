apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml, redis.yaml]
images:
  - name: warmgate
    newName: registry.example.com/warmgate # Where you pushed the image.
    newTag: 0.1.0
# The map's name carries a hash of the file, so an edit rolls the pods.
configMapGenerator:
  - name: warmgate
    files: [warmgate.toml]

# A KubeRay job. The image is Ray's with the distbp wheel installed. Its services stay inside the
# Kubernetes cluster, and KubeRay makes the token.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distbp
spec:
  entrypoint: >-
    distbp solve s3://REPLACE/store --out s3://REPLACE/result
    --checkpoint s3://REPLACE/checkpoints --workers 16
  shutdownAfterJobFinishes: true
  backoffLimit: 2 # a new attempt resumes from the checkpoints
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image REPLACE/distbp:0.1.0
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "8", memory: 32Gi}

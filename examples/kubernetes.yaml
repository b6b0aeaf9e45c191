# One pod for each node. Set the image, the collector, and the two counts of nodes.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: my-training-image
          command:
            - sh
            - -c
            # A pod can start before the first one's name is in DNS.
            - |
              until getent ahosts "$MASTER_ADDR" >/dev/null; do sleep 1; done
              exec rankscope run --nnodes "$NODES" --node-rank "$JOB_COMPLETION_INDEX" \
                --nproc-per-node "$RANKS_PER_NODE" \
                --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
            - sh
          args: [train.py]
          env:
            - {name: NODES, value: "2"}
            - {name: RANKS_PER_NODE, value: "8"}
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://gateway.observability:4318"}
            - {name: RANKSCOPE_DIR, value: /journal}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: journal, mountPath: /journal}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # An emptyDir would go with the pod, and a kill for memory takes the whole container.
        - {name: journal, hostPath: {path: /var/lib/rankscope, type: DirectoryOrCreate}}
        - {name: shm, emptyDir: {medium: Memory}}

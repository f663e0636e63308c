# Two nodes of 8 GPUs, on Kubernetes 1.29 or later. The claim `workspace` holds train.py, and both pods mount it.
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # Gives pod 0 the name train-0.train.
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 10  # The pods fail together, so each counts the same attempts.
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: FailJob  # The cause would recur.
        onExitCodes: {containerName: train, operator: In, values: [42]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
      containers:
        - name: train
          image: trainwright
          args:
            - run
            - --nnodes=2
            - --node-rank=$(NODE_INDEX)
            - --nproc-per-node=8
            - --master-addr=train-0.train
            - --run-dir=/workspace/runs/train/attempt-$(ATTEMPT)
            - --no-retry-status=42
            - --stall-kill=1800
            - train.py
          env:
            - name: NODE_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: ATTEMPT
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-index-failure-count']
          resources:
            limits: {nvidia.com/gpu: 8, memory: 512Gi}
          securityContext:
            capabilities: {add: [IPC_LOCK]}  # For InfiniBand and RoCE.
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: workspace, mountPath: /workspace}

# The agent on every GPU node. Set the image, apply this, then:
#   kubectl -n gpulse-agent create secret generic gpulse-agent --from-literal=server=URL --from-literal=token=TOKEN
apiVersion: v1
kind: Namespace
metadata:
  name: gpulse-agent
  labels:
    pod-security.kubernetes.io/enforce: privileged  # no other level allows the host's processes
---
# The agent never calls Kubernetes, so its account has no role and no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpulse-agent
  namespace: gpulse-agent
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpulse-agent
  namespace: gpulse-agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpulse-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpulse-agent}
    spec:
      serviceAccountName: gpulse-agent
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Both come with NVIDIA's GPU Operator.
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      # Nodes that are tainted as unhealthy need monitoring most.
      tolerations: [{operator: Exists}]
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: agent
          image: registry.example/gpulse-agent:0.1.0  # docker build --target agent .
          args:
            - agent
            - --server=$(GPULSE_SERVER)
            - --name=$(NODE_NAME)
            - --state-dir=/var/lib/gpulse-agent
            - --log-file=/var/log/containers/*.log
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: GPULSE_SERVER
              valueFrom: {secretKeyRef: {name: gpulse-agent, key: server}}
            - name: GPULSE_TOKEN
              valueFrom: {secretKeyRef: {name: gpulse-agent, key: token}}
            # The runtime exposes every GPU. A request for nvidia.com/gpu would take a GPU away from workloads.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            # Kubernetes gives added capabilities to root alone.
            runAsUser: 0
            runAsGroup: 0
            capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gpulse-agent}
            - {name: checkpoint, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            # Pods' volumes are mounted below this path. Without propagation, this mount would keep them from unmounting.
            - {name: plugins, mountPath: /var/lib/kubelet/plugins, readOnly: true, mountPropagation: HostToContainer}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
      volumes:
        # Kept on the host. Otherwise each new pod would look like a different machine that claims the node's name.
        - {name: state, hostPath: {path: /var/lib/gpulse-agent, type: DirectoryOrCreate}}
        - {name: checkpoint, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: plugins, hostPath: {path: /var/lib/kubelet/plugins, type: Directory}}
        - {name: pod-logs, hostPath: {path: /var/log/pods, type: Directory}}
        - {name: container-logs, hostPath: {path: /var/log/containers, type: Directory}}

//! The objects that the gateway makes: all that a pod has is listed here.

use std::net::SocketAddr;
use std::path::Path;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use moorage_protocol::confinement::{Confinement, Limit};
use moorage_protocol::place;
use moorage_runner::pod::{self, USER};
use serde_json::{Value, json};

use crate::config::{Kubernetes, Limits};
use crate::id::SessionId;
use crate::sandbox::Spec;
use crate::sandbox::limits::MIN_DEFAULT_PIDS;
use crate::sandbox::plan::{HOST_NAME, LINK, TMP_BYTES};

pub const GATEWAY_LABEL: &str = "moorage.gateway";
pub const SESSION_LABEL: &str = "moorage.session";
/// On the pod of the network test.
pub const PROBE_LABEL: &str = "moorage.probe";
/// The container that runs the runner, or the probe.
pub const MAIN: &str = "session";

/// What the scheduler sets aside where a profile has no limit: about what an idle agent takes.
const USUAL_MEMORY: &str = "200Mi";
const USUAL_MILLICORES: u64 = 50;
/// The limit where a profile has none. The gateway does not know the size of a pod's node.
const DEFAULT_MEMORY_BYTES: u64 = 4 << 30;

#[derive(Clone)]
pub struct Manifests {
    pub settings: Kubernetes,
    pub runner_image: String,
    /// The value of [`GATEWAY_LABEL`].
    pub gateway: String,
}

/// The name of a session's pod, and of its claim.
pub fn name(session: &SessionId) -> String {
    format!("moorage-{}", session.digits())
}

impl Manifests {
    fn metadata(&self, session: &SessionId) -> Value {
        json!({
            "name": name(session),
            "labels": {"app.kubernetes.io/name": "moorage-session", GATEWAY_LABEL: self.gateway, SESSION_LABEL: session},
        })
    }

    pub fn claim(&self, session: &SessionId) -> serde_json::Result<PersistentVolumeClaim> {
        serde_json::from_value(json!({
            "metadata": self.metadata(session),
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.settings.storage_class,
                "resources": {"requests": {"storage": self.settings.storage}},
            },
        }))
    }

    /// Not every storage class holds a volume to the size of its claim, so the watchdog does that too.
    pub fn confinement(&self, limits: &Limits) -> Confinement {
        let claimed = self.settings.storage.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
        Confinement {
            memory: Some(Limit { max: limits.memory.unwrap_or(DEFAULT_MEMORY_BYTES), has_cgroup: true }),
            pids: Some(Limit { max: MIN_DEFAULT_PIDS, has_cgroup: false }),
            disk: limits.disk.or(claimed),
            own_mounts: vec![place::HOME.into(), place::WORKSPACE.into()],
            shared_mounts: vec!["/".into()],
            ..Confinement::default()
        }
    }

    /// `agent` is a path in the runner's image.
    pub fn session(&self, spec: &Spec, image: &str, agent: Option<&Path>) -> serde_json::Result<Pod> {
        let mut command = vec![json!("moorage"), json!("runner"), json!("bring")];
        command.extend(agent.map(serde_json::to_value).transpose()?);
        let mut bring = container("bring", &self.runner_image, json!(command), short_job_resources());
        bring["volumeMounts"] = json!([
            {"name": "programs", "mountPath": pod::PROGRAMS},
            {"name": "files", "mountPath": pod::FILES},
        ]);

        let init = moorage_runner::bundle::init_command(&self.confinement(&spec.limits));
        let mut main = container(MAIN, image, json!(init), session_resources(&spec.limits));
        main["workingDir"] = place::WORKSPACE.into();
        main["volumeMounts"] = json!([
            {"name": "programs", "mountPath": "/opt/moorage", "readOnly": true},
            {"name": "programs", "mountPath": "/etc/passwd", "subPath": "passwd", "readOnly": true},
            {"name": "programs", "mountPath": "/etc/group", "subPath": "group", "readOnly": true},
            {"name": "files", "mountPath": place::HOME, "subPath": "home"},
            {"name": "files", "mountPath": place::WORKSPACE, "subPath": "workspace", "readOnly": spec.read_only_workspace},
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "link", "mountPath": LINK},
        ]);

        let files = match spec.is_ephemeral {
            true => json!({"name": "files", "emptyDir": {}}),
            false => json!({"name": "files", "persistentVolumeClaim": {"claimName": name(&spec.session)}}),
        };
        let mut pod = self.pod(&spec.session, main);
        pod["spec"]["initContainers"] = json!([bring]);
        pod["spec"]["volumes"] = json!([
            {"name": "programs", "emptyDir": {}},
            files,
            {"name": "tmp", "emptyDir": {"medium": "Memory", "sizeLimit": TMP_BYTES.to_string()}},
            {"name": "link", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
        ]);
        serde_json::from_value(pod)
    }

    /// A pod that is placed and labelled as a session's is, so that the same network policy applies to it.
    pub fn probe(&self, address: SocketAddr) -> serde_json::Result<Pod> {
        let command = json!(["moorage", "runner", "probe", address]);
        let main = container(MAIN, &self.runner_image, command, short_job_resources());
        let mut pod = self.pod(&SessionId::random(), main);
        pod["metadata"]["labels"][PROBE_LABEL] = "true".into();
        serde_json::from_value(pod)
    }

    fn pod(&self, session: &SessionId, main: Value) -> Value {
        let secrets: Vec<_> = self.settings.pull_secrets.iter().map(|name| json!({"name": name})).collect();
        json!({
            "metadata": self.metadata(session),
            "spec": {
                "containers": [main],
                "hostname": HOST_NAME,
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 5,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": USER.uid,
                    "runAsGroup": USER.gid,
                    "fsGroup": USER.gid,
                    // Otherwise each start would change the mode of every file.
                    "fsGroupChangePolicy": "OnRootMismatch",
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "nodeSelector": self.settings.node_selector,
                "tolerations": self.settings.tolerations,
                "runtimeClassName": self.settings.runtime_class,
                "imagePullSecrets": secrets,
            },
        })
    }
}

/// For the init container and the probe. A resource quota refuses a pod in which any container lacks one of these.
fn short_job_resources() -> Value {
    json!({"requests": {"memory": "32Mi", "cpu": "10m"}, "limits": {"memory": "256Mi", "cpu": "1"}})
}

fn session_resources(limits: &Limits) -> Value {
    let millicores = limits.cpus.map(|cpus| (cpus * 1000.0) as u64);
    let mut resources = json!({"limits": {}, "requests": {
        "memory": limits.memory.map_or(USUAL_MEMORY.into(), |bytes| bytes.to_string()),
        "cpu": format!("{}m", millicores.map_or(USUAL_MILLICORES, |limit| limit.min(USUAL_MILLICORES))),
    }});
    resources["limits"]["memory"] = limits.memory.unwrap_or(DEFAULT_MEMORY_BYTES).to_string().into();
    if let Some(millicores) = millicores {
        resources["limits"]["cpu"] = format!("{millicores}m").into();
    }
    resources
}

fn container(name: &str, image: &str, command: Value, resources: Value) -> Value {
    json!({
        "name": name,
        "image": image,
        "command": command,
        "resources": resources,
        // The end of the log comes with the pod's status, so the gateway needs no right to read logs.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    })
}

//! `submit --kubernetes`: a Job for a release of the chart.

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use willis_proto::{SECRET_VARIABLE, TOKEN_VARIABLE};
use willis_store::Digest;
use willis_study::{Origin, StudyFile, check_name};

use super::arguments::{Kubernetes, Submit};
use super::client::TOKEN_FILE_VARIABLE;
use crate::output::Output;

/// Holds the study's text. Unlike arguments and variables, annotations reach a pod as they are.
const ANNOTATION: &str = "willis/study";
/// `kubectl apply` keeps the whole Job in an annotation, and those hold 256 KiB together.
const MAX_JOB_BYTES: usize = 200 << 10;
/// Of the study's name in the Job's, which has at most 63 characters.
const MAX_NAME_LENGTH: usize = 40;
const TOKEN_FILE: &str = "/token/token";
/// As in the image.
const USER_ID: u32 = 65532;

pub fn print_job(arguments: &Submit) -> anyhow::Result<()> {
    let job = || {
        let origin = Origin::read(&arguments.study)?;
        let study = StudyFile::parse(&origin)?;
        check_name(study.name())?;
        let url = coordinator(arguments.remote.coordinator.as_deref(), &arguments.job.release);
        let job = job(study.name(), pod(&origin.text, &url, &arguments.job));
        ensure!(
            job.to_string().len() <= MAX_JOB_BYTES,
            "it is too long for a Job, which holds {} KiB; submit it without --kubernetes",
            MAX_JOB_BYTES >> 10
        );
        Ok(job)
    };
    // kubectl reads JSON, in which any text stays text.
    Output::Json.print(&job().with_context(|| arguments.study.display().to_string())?, String::new)
}

/// A URL on loopback is that of a forwarded port, and means nothing in a pod.
fn coordinator(given: Option<&str>, release: &str) -> String {
    let is_remote = |url: &&str| {
        let host = url.split_once("://").map_or(*url, |(_, host)| host);
        !host.is_empty() && !["localhost:", "127.", "[::1]"].iter().any(|own| host.starts_with(own))
    };
    given
        .filter(is_remote)
        .map_or_else(|| format!("https://{release}-coordinator:7457"), Into::into)
}

fn job(study: &str, pod: Value) -> Value {
    // A Job cannot be changed, so a changed study has to be another.
    let digest = Digest::of_value(&pod).to_string();
    let study = study[..study.len().min(MAX_NAME_LENGTH)].to_lowercase().replace(['_', '.'], "-");
    let study = study.trim_end_matches('-');
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": format!("willis-{study}-{}", &digest[..8]),
            "labels": { "app.kubernetes.io/name": "willis", "willis/study": study },
        },
        "spec": {
            "backoffLimit": 20,
            "podFailurePolicy": { "rules": [
                { "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] },
                // Submitting it again would resume a study that has failed or was cancelled.
                { "action": "FailJob", "onExitCodes": { "operator": "In", "values": [1, 2] } },
            ] },
            "template": pod,
        },
    })
}

fn pod(study: &str, url: &str, arguments: &Kubernetes) -> Value {
    let Kubernetes { release, image, pull_secret, token_secret, user } = arguments;
    let container = |name: &str, args: Value, env: Value| {
        json!({
            "name": name,
            "image": image,
            "args": args,
            "env": env,
            "resources": {
                "requests": { "cpu": "10m", "memory": "64Mi" },
                "limits": { "cpu": "500m", "memory": "1Gi" },
            },
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                { "name": "study", "mountPath": "/study" },
                { "name": "token", "mountPath": "/token" },
            ],
        })
    };
    let from_secret = |variable: &str, name: &str, key: &str| json!({ "name": variable, "valueFrom": { "secretKeyRef": { "name": name, "key": key } } });
    let (token, minting) = match token_secret {
        Some(name) => (from_secret(TOKEN_VARIABLE, name, "token"), None),
        None => {
            let user = format!("--user={}", literal(user));
            let args = json!(["token", "create", "--role=submitter", user, "--out", TOKEN_FILE]);
            let secret = from_secret(SECRET_VARIABLE, &format!("{release}-secret"), "secret");
            let token = json!({ "name": TOKEN_FILE_VARIABLE, "value": TOKEN_FILE });
            (token, Some(container("token", args, json!([secret]))))
        }
    };
    let args = json!(["submit", "/study/study.toml", "--as-job", "--coordinator", literal(url)]);
    let study_file = json!({
        "path": "study.toml",
        "fieldRef": { "fieldPath": format!("metadata.annotations['{ANNOTATION}']") },
    });
    json!({
        "metadata": {
            "labels": { "app.kubernetes.io/name": "willis", "app.kubernetes.io/component": "submit" },
            "annotations": { ANNOTATION: study },
        },
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": Vec::from_iter(pull_secret.iter().map(|name| json!({ "name": name }))),
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": USER_ID,
                "runAsGroup": USER_ID,
                "seccompProfile": { "type": "RuntimeDefault" },
            },
            "initContainers": Vec::from_iter(minting),
            "containers": [container("submit", args, json!([token]))],
            "volumes": [
                { "name": "study", "downwardAPI": { "items": [study_file] } },
                { "name": "token", "emptyDir": { "medium": "Memory" } },
            ],
        },
    })
}

/// Kubernetes expands `$(NAME)` in arguments, and one such name holds the cluster's secret.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

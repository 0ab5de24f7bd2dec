//! The calls of MLflow's REST API that tracking needs.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use reqwest::header::CONTENT_TYPE;
use reqwest::{RequestBuilder, StatusCode, Url};
use serde_json::{Value, json};

const TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_EXPERIMENT: &str = "willis";
/// MLflow's limits: entries of one batch, and characters of a value.
const BATCH_METRICS: usize = 1000;
const BATCH_PARAMETERS: usize = 100;
const VALUE_LENGTH: usize = 5000;
/// Of an answer that is no JSON, such as a proxy's page.
const QUOTED_LENGTH: usize = 200;

/// The tags by which a run is found again: its study's identity, and its own name.
const IDENTITY_TAG: &str = "willis.identity";
const NAME_TAG: &str = "willis.name";
const REASON_TAG: &str = "willis.reason";

pub struct Client {
    http: reqwest::Client,
    api: Url,
    experiment: String,
}

/// A run as MLflow has it.
pub struct Tracked(Value);

/// One value of a metric.
pub struct Measure {
    pub key: String,
    pub value: f64,
    pub step: u64,
    /// In seconds since 1970.
    pub time: f64,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn milliseconds(seconds: f64) -> u64 {
    (1000.0 * seconds) as u64
}

/// JSON from protobuf may have 64-bit numbers as text.
fn whole_number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}

fn entry(key: &str, value: &str) -> Value {
    json!({ "key": key, "value": value[..value.floor_char_boundary(VALUE_LENGTH)] })
}

impl Client {
    pub fn new(uri: &str) -> anyhow::Result<Self> {
        // Without the text, which may hold a password.
        let api = Url::parse(&format!("{}/api/2.0/mlflow/", uri.trim_end_matches('/'))).ok();
        let api = api.filter(|own| matches!(own.scheme(), "http" | "https"));
        Ok(Self {
            api: api.context("it is not the http:// or https:// URL of a tracking server")?,
            http: reqwest::Client::builder().timeout(TIMEOUT).build()?,
            experiment: variable("MLFLOW_EXPERIMENT_NAME").unwrap_or(DEFAULT_EXPERIMENT.into()),
        })
    }

    /// The experiment's id. It is made if it is not there.
    pub async fn experiment(&self) -> anyhow::Result<String> {
        let mut url = self.api.join("experiments/get-by-name")?;
        url.query_pairs_mut().append_pair("experiment_name", &self.experiment);
        let found = match send(self.http.get(url)).await? {
            Some(mut answer) => answer["experiment"].take(),
            None => self.post("experiments/create", json!({ "name": self.experiment })).await?,
        };
        ensure!(
            found["lifecycle_stage"] != "deleted",
            "its experiment {:?} is deleted",
            self.experiment
        );
        Ok(found["experiment_id"].as_str().context("its answer names no experiment")?.into())
    }

    /// A study's runs by their names, with those that someone has deleted.
    pub async fn search(
        &self,
        experiment: &str,
        identity: &str,
    ) -> anyhow::Result<HashMap<String, Tracked>> {
        ensure!(identity.bytes().all(|own| own.is_ascii_alphanumeric()), "its identity is damaged");
        let mut query = json!({
            "experiment_ids": [experiment],
            "filter": format!("tags.`{IDENTITY_TAG}` = '{identity}'"),
            "run_view_type": "ALL",
        });
        let mut found = HashMap::new();
        loop {
            let mut page = self.post("runs/search", query.clone()).await?;
            for run in
                page["runs"].as_array_mut().into_iter().flatten().map(|own| Tracked(own.take()))
            {
                found.insert(run.tag(NAME_TAG).into(), run);
            }
            match page["next_page_token"].as_str().filter(|token| !token.is_empty()) {
                Some(token) => query["page_token"] = token.into(),
                None => return Ok(found),
            }
        }
    }

    /// `start` is in seconds since 1970.
    pub async fn create(
        &self,
        [experiment, identity, name]: [&str; 3],
        start: f64,
        tags: &[(&str, &str)],
    ) -> anyhow::Result<Tracked> {
        let own = [(IDENTITY_TAG, identity), (NAME_TAG, name)];
        let tags: Vec<_> = own.iter().chain(tags).map(|(key, value)| entry(key, value)).collect();
        let run = json!({ "experiment_id": experiment, "run_name": name, "start_time": milliseconds(start), "tags": tags });
        Ok(Tracked(self.post("runs/create", run).await?["run"].take()))
    }

    pub async fn log_parameters(
        &self,
        run: &Tracked,
        all: &[(String, Value)],
    ) -> anyhow::Result<()> {
        let parameter = |(key, value): &(String, Value)| match value {
            Value::String(text) => entry(key, text),
            value => entry(key, &value.to_string()),
        };
        for batch in all.chunks(BATCH_PARAMETERS) {
            let batch = Vec::from_iter(batch.iter().map(parameter));
            self.post("runs/log-batch", json!({ "run_id": run.id(), "params": batch })).await?;
        }
        Ok(())
    }

    /// In order. Values that are not finite are left out, since JSON has none.
    pub async fn log_measures(&self, run: &Tracked, all: &[Measure]) -> anyhow::Result<()> {
        let metric = |Measure { key, value, step, time }: &Measure| json!({ "key": key, "value": value, "step": step, "timestamp": milliseconds(*time) });
        let all: Vec<_> = all.iter().filter(|own| own.value.is_finite()).map(metric).collect();
        for batch in all.chunks(BATCH_METRICS) {
            self.post("runs/log-batch", json!({ "run_id": run.id(), "metrics": batch })).await?;
        }
        Ok(())
    }

    /// Unless it has that status and reason. `end` is in seconds since 1970, and counts if it has ended.
    pub async fn set_status(
        &self,
        run: &Tracked,
        status: &str,
        reason: &str,
        end: f64,
    ) -> anyhow::Result<()> {
        let tag = entry(REASON_TAG, reason);
        if tag["value"] != run.tag(REASON_TAG) {
            self.post("runs/log-batch", json!({ "run_id": run.id(), "tags": [tag] })).await?;
        }
        if run.status() != status {
            let mut change = json!({ "run_id": run.id(), "status": status });
            if is_end(status) {
                change["end_time"] = milliseconds(end).into();
            }
            self.post("runs/update", change).await?;
        }
        Ok(())
    }

    async fn post(&self, call: &str, body: Value) -> anyhow::Result<Value> {
        let request = self.http.post(self.api.join(call)?).header(CONTENT_TYPE, "application/json");
        let answer = send(request.body(body.to_string())).await?;
        answer.with_context(|| format!("it answers {call} with 404 Not Found"))
    }
}

/// With the credentials that MLflow's own client reads. `None` if there is no such thing.
async fn send(mut request: RequestBuilder) -> anyhow::Result<Option<Value>> {
    if let Some(user) = variable("MLFLOW_TRACKING_USERNAME") {
        request = request.basic_auth(user, variable("MLFLOW_TRACKING_PASSWORD"));
    } else if let Some(token) = variable("MLFLOW_TRACKING_TOKEN") {
        request = request.bearer_auth(token);
    }
    let answer = request.send().await?;
    let (status, body) = (answer.status(), answer.bytes().await?);
    match serde_json::from_slice::<Value>(&body) {
        _ if status == StatusCode::NOT_FOUND => Ok(None),
        Ok(json) if status.is_success() && json.is_object() => Ok(Some(json)),
        _ => {
            let start = String::from_utf8_lossy(&body[..body.len().min(QUOTED_LENGTH)]);
            bail!("it answers {status}: {start:?}")
        }
    }
}

fn is_end(status: &str) -> bool {
    !matches!(status, "RUNNING" | "SCHEDULED")
}

impl Tracked {
    pub fn id(&self) -> &str {
        self.0["info"]["run_id"].as_str().unwrap_or_default()
    }

    pub fn status(&self) -> &str {
        self.0["info"]["status"].as_str().unwrap_or_default()
    }

    pub fn has_ended(&self) -> bool {
        is_end(self.status())
    }

    pub fn is_deleted(&self) -> bool {
        self.0["info"]["lifecycle_stage"] == "deleted"
    }

    pub fn has_parameter(&self, key: &str) -> bool {
        self.find("params", key).is_some()
    }

    /// The latest step at which it has a metric.
    pub fn last_step(&self, key: &str) -> Option<u64> {
        whole_number(&self.find("metrics", key)?["step"])
    }

    /// In seconds since 1970.
    pub fn end(&self) -> Option<f64> {
        whole_number(&self.0["info"]["end_time"]).map(|milliseconds| milliseconds as f64 / 1000.0)
    }

    fn tag(&self, key: &str) -> &str {
        self.find("tags", key).and_then(|own| own["value"].as_str()).unwrap_or_default()
    }

    fn find(&self, list: &str, key: &str) -> Option<&Value> {
        self.0["data"][list].as_array()?.iter().find(|own| own["key"] == key)
    }
}

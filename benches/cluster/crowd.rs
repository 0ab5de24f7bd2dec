//! One coordinator with 1,000 simulated workers and 10,000 runs.

use std::time::{Duration, Instant};

use tokio_stream::wrappers::UnboundedReceiverStream;
use willis_proto::holding::Phase;
use willis_proto::worker_message::Body;
use willis_proto::workers_client::WorkersClient;
use willis_proto::{
    Address, HEARTBEAT_INTERVAL, Heartbeat, Hello, Holding, Offer, Pace, WorkerMessage, order,
};

use crate::harness::{Cluster, ENDLESS, eventually};
use crate::range;

const WORKERS: u64 = 1000;
const RUNS: u64 = 10_000;

/// Has a connection of its own, fetches its run, and reports steps that it does not take.
async fn simulate(address: Address, id: u64) {
    let (outbox, messages) = tokio::sync::mpsc::unbounded_channel();
    let send = |body| drop(outbox.send(WorkerMessage { body: Some(body) }));
    let offer = Offer {
        name: format!("simulated-{id}"),
        device: "cpu".into(),
        precisions: vec!["f32".into()],
        ..Offer::default()
    };
    let mut heartbeat = Heartbeat { orders_taken: Some(0), ..Heartbeat::default() };
    send(Body::Hello(Hello { id, offer: Some(offer), heartbeat: Some(heartbeat.clone()) }));
    let mut client = WorkersClient::new(address.connection());
    let mut orders =
        client.join(UnboundedReceiverStream::new(messages)).await.unwrap().into_inner();
    let mut pulse = tokio::time::interval(HEARTBEAT_INTERVAL);
    loop {
        tokio::select! {
            order = orders.message() => {
                let Ok(Some(order)) = order else { return };
                (heartbeat.orders_taken, heartbeat.holding) = (heartbeat.orders_taken.map(|count| count + 1), None);
                if let Some(order::Body::Assign(order)) = order.body {
                    client.describe(order.run.clone().unwrap()).await.unwrap();
                    let (phase, pace) = (Phase::Training.into(), Some(Pace { step_seconds: 0.5, waiting_seconds: 0.0 }));
                    let (run, gang) = (order.run, order.gang);
                    heartbeat.holding = Some(Holding { run, gang, phase, pace, loss: Some(1.0), ..Holding::default() });
                }
            }
            _ = pulse.tick() => {}
        }
        if let Some(holding) = &mut heartbeat.holding {
            (holding.step, holding.device_seconds) =
                (Some(holding.step() + 1), holding.device_seconds + 0.5);
        }
        send(Body::Heartbeat(heartbeat.clone()));
    }
}

pub fn measure() {
    let cluster = Cluster::start();
    let preparing = cluster.worker("real");
    cluster.submit("s", &format!("{ENDLESS}\nseeds = {:?}", Vec::from_iter(0..RUNS)));
    cluster.stepping("s", &["real"], 0);
    drop(preparing);

    let (runtime, began) = (
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap(),
        Instant::now(),
    );
    let address = Address::new(&cluster.url, &cluster.worker_token.parse().unwrap()).unwrap();
    for id in 0..WORKERS {
        runtime.spawn(simulate(address.clone(), id));
        std::thread::sleep(Duration::from_millis(1));
    }
    eventually("all train", || {
        (cluster.json("status")["studies"][0]["workers"] == WORKERS).then_some(())
    });
    println!("{WORKERS} workers have a run after {:.1} s", began.elapsed().as_secs_f64());
    std::thread::sleep(Duration::from_secs(10));
    for command in ["status", "status s", "status s --json"] {
        let time = |_| {
            std::thread::sleep(Duration::from_millis(130));
            let began = Instant::now();
            cluster.text(command);
            1e3 * began.elapsed().as_secs_f64()
        };
        println!("`willis {command}`, ms: {}", range(&Vec::from_iter((0..30).map(time)), 0));
    }
    assert_eq!(cluster.json("status")["studies"][0]["workers"], WORKERS);
    let status = std::fs::read_to_string(format!(
        "/proc/{}/status",
        cluster.coordinator.as_ref().unwrap().0.id()
    ))
    .unwrap();
    println!(
        "the coordinator's {}",
        status.lines().find(|line| line.starts_with("VmHWM")).unwrap()
    );
}

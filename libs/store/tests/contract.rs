//! One suite for a local folder and a real S3 server.

use willis_store::{Created, Error, Folder};

async fn check_contract(address: &str) {
    let folder = Folder::open(address).unwrap();
    assert_eq!(folder.list("").await.unwrap(), [""; 0]);
    assert!(matches!(folder.read("absent").await, Err(Error::NotFound(_))));
    assert_eq!(folder.manifest::<f64>("absent").await.unwrap(), None);
    assert!(matches!(folder.read("../outside").await, Err(Error::Address { .. })));

    let name = "data^set 100%/müller #a.nii";
    let object = folder.put_object(name, "voxels".into()).await.unwrap();
    assert_eq!(folder.put_object(name, "voxels".into()).await.unwrap(), object);
    assert!(folder.put_object(name, "others".into()).await.is_err());
    assert_eq!(folder.get_object(&object).await.unwrap(), "voxels");

    let claims = [0.1, 0.2, 0.3, 0.4];
    let race = claims.iter().map(|claim| folder.commit("terms/1.json", claim));
    let outcomes = futures::future::try_join_all(race).await.unwrap();
    let winners: Vec<_> = (0..4).filter(|&i| outcomes[i] == Created::Now).collect();
    assert_eq!(winners.len(), 1);
    assert_eq!(folder.manifest("terms/1.json").await.unwrap(), Some(claims[winners[0]]));

    assert_eq!(folder.list("").await.unwrap(), [name, "terms/1.json"]);
    assert_eq!(folder.list("terms").await.unwrap(), ["terms/1.json"]);
    folder.delete(name).await.unwrap();
    folder.delete(name).await.unwrap();
    assert_eq!(folder.create(name, "voxel".into()).await.unwrap(), Created::Now);
    assert!(matches!(folder.get_object(&object).await, Err(Error::Damaged { .. })));
}

#[tokio::test]
async fn local_folder() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("here")).unwrap();
    check_contract(root.path().join("here/../new store^1/x").to_str().unwrap()).await;
}

#[tokio::test]
#[ignore = "needs WILLIS_TEST_S3"]
async fn s3_bucket() {
    let bucket = std::env::var("WILLIS_TEST_S3").unwrap();
    check_contract(&format!("{bucket}/contract {}/", std::process::id())).await;
}

#[tokio::test]
async fn edited_and_newer_manifests_are_refused() {
    let root = tempfile::tempdir().unwrap();
    let folder = Folder::open(root.path().to_str().unwrap()).unwrap();
    assert_eq!(folder.commit("a.json", &"kept").await.unwrap(), Created::Now);
    let text = std::fs::read_to_string(root.path().join("a.json")).unwrap();
    let read_with = async |from, to| {
        std::fs::write(root.path().join("a.json"), text.replace(from, to)).unwrap();
        folder.manifest::<String>("a.json").await
    };
    assert!(matches!(read_with("kept", "lost").await, Err(Error::Damaged { .. })));
    let newer = read_with("\"format\": 1", "\"format\": 2").await;
    assert!(matches!(newer, Err(Error::Newer { version: 2, .. })));
}

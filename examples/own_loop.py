"""A training loop of your own, with our network and loss. It learns to find two bright squares."""

import torch

import fastuav

device = "cuda" if torch.cuda.is_available() else "cpu"
model = fastuav.create_model("ada-yolo", num_classes=1).to(device, memory_format=torch.channels_last)
criterion = fastuav.DetectionLoss(model.strides, box_loss="wiou3").to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

images = torch.zeros(2, 3, 64, 64, device=device)  # RGB from 0 to 1; sides are multiples of 32
images[0, :, 8:20, 30:42] = images[1, :, 40:48, 10:18] = 1
targets = fastuav.Targets(  # one row for each box of the batch, in pixels
    boxes_xyxy=torch.tensor([[30.0, 8, 42, 20], [10, 40, 18, 48]], device=device),
    class_ids=torch.tensor([0, 0], device=device),
    image_ids=torch.tensor([0, 1], device=device),
)

losses = []
for step in range(5):
    loss, terms = criterion(model(images), targets)  # the terms are the box, class and DFL loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    print(f"step {step}: loss {losses[-1]:.2f}")
